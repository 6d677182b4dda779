#include "store/hf_config.h"

#include "base/json.h"
#include "gpt/shape/family.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MOST_SIZE = 1 << 24, LLAMA_DEFAULT_CONTEXT = 2048 };

// NULL for a key that is absent or null, which transformers treats alike.
static json_t *value_in(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static bool is_text(const json_t *value, const char *text) {
    return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

static Status unsupported(const char *key, const json_t *value, const char *supported) {
    char text[80] = "";
    const size_t size = json_dumpb(value, text, sizeof text - 1, JSON_ENCODE_ANY);
    return BAD_INPUT("%s%s%s is not supported; octet needs %s", key,
                     size < sizeof text ? " = " : "", size < sizeof text ? text : "", supported);
}

// These three leave their result alone if the key is absent; a count or number still 0 is missing.
static Status read_count(const json_t *object, const char *key, int64_t *count) {
    const json_t *value = value_in(object, key);
    if (value == NULL) {
        return *count != 0 ? STATUS_OK : BAD_INPUT("%s is missing", key);
    }
    const double number = json_number_value(value);
    if (number < 1 || number > MOST_SIZE || number != (double)(int64_t)number) {
        return BAD_INPUT("%s must be a whole number from 1 to %d", key, MOST_SIZE);
    }
    *count = (int64_t)number;
    return STATUS_OK;
}

static Status read_number(const json_t *object, const char *key, double *number) {
    const json_t *value = value_in(object, key);
    if (value == NULL) {
        return *number != 0 ? STATUS_OK : BAD_INPUT("%s is missing", key);
    }
    *number = json_number_value(value);
    return *number > 0 ? STATUS_OK : BAD_INPUT("%s must be a number above 0", key);
}

static Status read_flag(const json_t *object, const char *key, int *flag) {
    const json_t *value = value_in(object, key);
    *flag = value != NULL ? json_is_true(value) : *flag;
    return value == NULL || json_is_boolean(value) ? STATUS_OK
                                                   : BAD_INPUT("%s must be true or false", key);
}

static Status check_absent(const json_t *object, const char *const *keys) {
    for (; keys != NULL && *keys != NULL; keys++) {
        const json_t *value = value_in(object, *keys);
        const bool zero = json_is_number(value) && json_number_value(value) == 0;
        if (value != NULL && !json_is_false(value) && !zero) {
            return unsupported(*keys, value, "a model without it");
        }
    }
    return STATUS_OK;
}

static Status check_word(const json_t *object, const Field *field) {
    const json_t *value = value_in(object, field->hf_key);
    for (const char *const *word = field->hf_words; *word != NULL; word++) {
        if (value == NULL || is_text(value, *word)) {
            return STATUS_OK;
        }
    }
    char quoted[40];
    snprintf(quoted, sizeof quoted, "\"%s\"", field->hf_words[0]);
    return unsupported(field->hf_key, value, quoted);
}

static Status read_squash(const json_t *object, const char *key, Squash *squash) {
    const json_t *value = value_in(object, key);
    if (value == NULL) {
        return BAD_INPUT("%s is missing", key);
    }
    for (*squash = 0; *squash < SQUASH_COUNT; (*squash)++) {
        if (is_text(value, squash_name(*squash))) {
            return STATUS_OK;
        }
    }
    return unsupported(key, value, "tanh, pade, softsign or hardtanh");
}

// A key among RoPE's own overrules the same key at the top of the config.
static const json_t *holder_of(const char *key, const json_t *rope, const json_t *object) {
    return value_in(rope, key) != NULL ? rope : object;
}

// For the original length it is the other way round, and its default is the whole context.
static Status read_llama3_scaling(const json_t *rope, const json_t *object, RopeScaling *scaling) {
    static const char ORIGINAL[] = "original_max_position_embeddings";
    *scaling = (RopeScaling){0};
    TRY(read_number(rope, "factor", &scaling->factor));
    TRY(read_number(rope, "low_freq_factor", &scaling->low_freq_factor));
    TRY(read_number(rope, "high_freq_factor", &scaling->high_freq_factor));
    if (scaling->high_freq_factor <= scaling->low_freq_factor) {
        return BAD_INPUT("high_freq_factor must be above low_freq_factor");
    }
    int64_t *original = &scaling->original_max_position_embeddings;
    *original = LLAMA_DEFAULT_CONTEXT;
    TRY(read_count(object, "max_position_embeddings", original));
    TRY(read_count(rope, ORIGINAL, original));
    return read_count(object, ORIGINAL, original);
}

static Status read_rope_options(const json_t *rope, const json_t *object, ModelShape *shape) {
    static const char PART[] = "partial_rotary_factor";
    if (rope != NULL && !json_is_object(rope)) {
        return BAD_INPUT("it must be an object");
    }
    const json_t *part = value_in(holder_of(PART, rope, object), PART);
    if (part != NULL && json_number_value(part) != 1) {
        return unsupported(PART, part, "1");
    }
    TRY(read_number(holder_of("rope_theta", rope, object), "rope_theta", &shape->rope_theta));
    const char *key = value_in(rope, "rope_type") != NULL ? "rope_type" : "type";
    const json_t *type = value_in(rope, key);
    if (is_text(type, "llama3")) {
        return read_llama3_scaling(rope, object, &shape->rope_scaling);
    }
    return type == NULL || is_text(type, "default")
               ? STATUS_OK
               : unsupported(key, type, "\"default\" or \"llama3\"");
}

// rope_scaling, unless it is empty, replaces all of rope_parameters.
static Status read_rope(const json_t *object, ModelShape *shape) {
    const json_t *scaling = value_in(object, "rope_scaling");
    const bool is_empty =
        scaling == NULL || (json_is_object(scaling) && !json_object_size(scaling));
    const char *key = is_empty ? "rope_parameters" : "rope_scaling";
    const json_t *rope = value_in(object, key);
    const Status status = read_rope_options(rope, object, shape);
    if (status != STATUS_OK && rope != NULL) {
        error_prefix("%s", key);
    }
    return status;
}

static Status read_field(const json_t *object, const Field *field, ModelShape *shape) {
    void *member = (char *)shape + field->offset;
    field_set(field, shape, field->hf_fallback);
    switch (field->kind) {
    case FIELD_COUNT: return read_count(object, field->hf_key, member);
    case FIELD_NUMBER: return read_number(object, field->hf_key, member);
    case FIELD_FLAG: return read_flag(object, field->hf_key, member);
    case FIELD_SQUASH: return read_squash(object, field->hf_key, member);
    case FIELD_WORD: return check_word(object, field);
    default: return read_rope(object, shape);
    }
}

static Status write_rope(const ModelShape *shape, json_t *object) {
    const RopeScaling *scaling = &shape->rope_scaling;
    TRY(json_put(object, "rope_theta", json_real(shape->rope_theta)));
    if (scaling->factor == 0) {
        return STATUS_OK;
    }
    return json_put(object, "rope_scaling",
                    json_pack("{s:s, s:f, s:f, s:f, s:I}", "rope_type", "llama3", "factor",
                              scaling->factor, "low_freq_factor", scaling->low_freq_factor,
                              "high_freq_factor", scaling->high_freq_factor,
                              "original_max_position_embeddings",
                              (json_int_t)scaling->original_max_position_embeddings));
}

static Status write_field(const Field *field, const ModelShape *shape, json_t *object) {
    const char *key = field->hf_key;
    const double value = field_get(field, shape);
    switch (field->kind) {
    case FIELD_COUNT: return json_put(object, key, json_integer((json_int_t)value));
    case FIELD_NUMBER: return json_put(object, key, json_real(value));
    case FIELD_FLAG: return json_put(object, key, json_boolean(value != 0));
    case FIELD_SQUASH: return json_put(object, key, json_string(squash_name((Squash)value)));
    case FIELD_WORD: return json_put(object, key, json_string(field->hf_words[0]));
    default: return write_rope(shape, object);
    }
}

static Status read_shape(const json_t *object, ModelShape *shape) {
    const json_t *type = value_in(object, "model_type");
    if (type == NULL) {
        return BAD_INPUT("model_type is missing");
    }
    char known[160] = "";
    const Family *const *family = FAMILIES;
    for (; *family != NULL && !is_text(type, (*family)->hf.model_type); family++) {
        const size_t used = strlen(known);
        if ((*family)->hf.built_in) {
            snprintf(known + used, sizeof known - used, "\"%s\", ", (*family)->hf.model_type);
        }
    }
    if (*family == NULL) {
        const size_t used = strlen(known);
        snprintf(known + used, sizeof known - used, "or one of its own exports");
        return unsupported("model_type", type, known);
    }
    const HfNames *names = &(*family)->hf;
    const json_t *classes = value_in(object, "architectures");
    if (classes != NULL && !is_text(json_array_get(classes, 0), names->class_name)) {
        return unsupported("architectures", classes, names->class_name);
    }
    TRY(check_absent(object, names->absent_keys));
    *shape = shape_open(*family);
    EACH_FIELD (field, *family) {
        TRY(field->hf_key != NULL ? read_field(object, field, shape) : STATUS_OK);
    }
    return shape_complete(shape);
}

static Status read_own_keys(json_t *object, HfConfig *config) {
    const json_t *own = value_in(object, "octet");
    if (own == NULL) {
        const json_t *quantization = value_in(object, "quantization_config");
        return quantization == NULL ? STATUS_OK
                                    : unsupported("quantization_config", quantization,
                                                  "fp32, bf16 or fp16 weights, or its own export");
    }
    int64_t version = 0;
    TRY(read_count(own, "export_version", &version));
    if (version > HF_EXPORT_VERSION) {
        return BAD_INPUT("it is an export of version %" PRId64 ", which needs a newer octet",
                         version);
    }
    config->settings = value_in(own, "settings");
    if (config->settings != NULL && !json_is_object(config->settings)) {
        return BAD_INPUT("octet.settings must be an object");
    }
    return read_flag(own, "byte_tokens", &config->byte_tokens);
}

Status hf_config_read(json_t *object, HfConfig *config) {
    *config = (HfConfig){.context = LLAMA_DEFAULT_CONTEXT};
    TRY(read_own_keys(object, config));
    TRY(read_shape(object, &config->shape));
    TRY(read_count(object, "vocab_size", &config->shape.vocab));
    TRY(read_count(object, "max_position_embeddings", &config->context));
    return hf_config_read_ends(object, config);
}

Status hf_config_read_ends(const json_t *object, HfConfig *config) {
    const json_t *ends = value_in(object, "eos_token_id");
    const size_t count = json_is_array(ends) ? json_array_size(ends) : ends != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *end = json_is_array(ends) ? json_array_get(ends, i) : ends;
        if (!json_is_integer(end)) {
            return BAD_INPUT("eos_token_id must be an id, or a list of ids");
        }
        // Some configs keep a default that lies outside their vocabulary, and so never occurs.
        if (json_integer_value(end) < config->shape.vocab) {
            end_tokens_add(&config->ends, json_integer_value(end));
        }
    }
    return config->ends.count <= MOST_END_TOKENS / 2
               ? STATUS_OK
               : BAD_INPUT("eos_token_id is over the limit of %d ids", MOST_END_TOKENS / 2);
}

Status hf_config_write_ends(const HfConfig *config, json_t *object) {
    const EndTokens *ends = &config->ends;
    if (ends->count < 2) {
        return json_put(object, "eos_token_id",
                        ends->count == 1 ? json_integer(ends->ids[0]) : json_null());
    }
    json_t *ids = json_array();
    TRY(json_put(object, "eos_token_id", ids));
    for (int i = 0; i < ends->count; i++) {
        if (json_array_append_new(ids, json_integer(ends->ids[i])) != 0) {
            return FAILED("out of memory");
        }
    }
    return STATUS_OK;
}

Status hf_config_write(const HfConfig *config, json_t *object) {
    const ModelShape *shape = &config->shape;
    TRY(json_put(object, "architectures", json_pack("[s]", shape->family->hf.class_name)));
    TRY(json_put(object, "model_type", json_string(shape->family->hf.model_type)));
    TRY(json_put(object, "vocab_size", json_integer(shape->vocab)));
    EACH_FIELD (field, shape->family) {
        TRY(field->hf_key != NULL ? write_field(field, shape, object) : STATUS_OK);
    }
    // transformers reads this of every model, even if the family leaves no choice.
    TRY(json_put(object, "tie_word_embeddings", json_boolean(shape->tied)));
    TRY(json_put(object, "max_position_embeddings", json_integer(config->context)));
    TRY(hf_config_write_ends(config, object));
    return json_put(object, "octet",
                    json_pack("{s:i, s:b, s:O*}", "export_version", HF_EXPORT_VERSION,
                              "byte_tokens", config->byte_tokens, "settings", config->settings));
}
