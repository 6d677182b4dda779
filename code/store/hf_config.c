#include "store/hf_config.h"

#include "base/json.h"
#include "base/size.h"
#include "gpt/shape/family.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_SIZE = 1 << 24, LLAMA_DEFAULT_CONTEXT = 2048 };

// Options of Llama and of its near relatives that octet lacks. Each must be absent, false or zero.
static const char *const ABSENT_OPTIONS[] = {
    "attention_bias",   "mlp_bias",       "attention_dropout",
    "rope_interleaved", "sliding_window", "auto_map",
};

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

static Status read_flag(const json_t *object, const char *key, bool *flag) {
    const json_t *value = value_in(object, key);
    *flag = value != NULL ? json_is_true(value) : *flag;
    return value == NULL || json_is_boolean(value) ? STATUS_OK
                                                   : BAD_INPUT("%s must be true or false", key);
}

static Status check_llama_options(const json_t *object) {
    for (int64_t i = 0; i < COUNT_OF(ABSENT_OPTIONS); i++) {
        const json_t *value = value_in(object, ABSENT_OPTIONS[i]);
        const bool zero = json_is_number(value) && json_number_value(value) == 0;
        if (value != NULL && !json_is_false(value) && !zero) {
            return unsupported(ABSENT_OPTIONS[i], value, "a model without it");
        }
    }
    const json_t *activation = value_in(object, "hidden_act");
    if (activation != NULL && !is_text(activation, "silu") && !is_text(activation, "swish")) {
        return unsupported("hidden_act", activation, "\"silu\"");
    }
    return STATUS_OK;
}

// A key among RoPE's own overrules the same key at the top of the config.
static const json_t *holder_of(const char *key, const json_t *rope, const json_t *object) {
    return value_in(rope, key) != NULL ? rope : object;
}

// For the original length it is the other way round, and its default is the whole context.
static Status read_llama3_scaling(const json_t *rope, const json_t *object, RopeScaling *scaling) {
    static const char ORIGINAL[] = "original_max_position_embeddings";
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

// The defaults are those of LlamaConfig.
static Status read_llama(const json_t *object, ModelShape *shape) {
    *shape = (ModelShape){.arch = ARCH_LLAMA, .rope_theta = 10000, .norm_epsilon = 1e-6};
    TRY(check_llama_options(object));
    TRY(read_count(object, "hidden_size", &shape->width));
    TRY(read_count(object, "intermediate_size", &shape->ffn));
    TRY(read_count(object, "num_hidden_layers", &shape->layers));
    TRY(read_count(object, "num_attention_heads", &shape->heads));
    shape->kv_heads = shape->heads;
    shape->head_width = max_i64(1, shape->width / shape->heads);
    TRY(read_count(object, "num_key_value_heads", &shape->kv_heads));
    TRY(read_count(object, "head_dim", &shape->head_width));
    TRY(read_number(object, "rms_norm_eps", &shape->norm_epsilon));
    TRY(read_flag(object, "tie_word_embeddings", &shape->tied));
    TRY(read_rope(object, shape));
    return shape_check_llama(shape);
}

// The sizes go through a dims string, so that they are held to its rules.
static Status read_tscale(const json_t *object, ModelShape *shape) {
    ModelShape sizes = {.arch = ARCH_TSCALE};
    TRY(read_count(object, "hidden_size", &sizes.width));
    TRY(read_count(object, "intermediate_size", &sizes.ffn));
    TRY(read_count(object, "num_hidden_layers", &sizes.layers));
    TRY(read_count(object, "num_attention_heads", &sizes.heads));
    TRY(read_count(object, "head_dim", &sizes.head_width));
    TRY(read_count(object, "attention_window", &sizes.window));
    TRY(shape_parse_dims(shape_dims(&sizes).text, shape));
    if (shape->head_width != sizes.head_width || shape->ffn != sizes.ffn) {
        return BAD_INPUT("head_dim and intermediate_size are not those of a tscale model");
    }
    return STATUS_OK;
}

static Status read_elman(const json_t *object, ModelShape *shape) {
    ShapeChoice choice = {.activation = 0};
    TRY(read_count(object, "hidden_size", &choice.width));
    TRY(read_count(object, "intermediate_size", &choice.inner));
    TRY(read_count(object, "num_hidden_layers", &choice.layers));
    const json_t *activation = value_in(object, "hidden_act");
    if (activation == NULL) {
        return BAD_INPUT("hidden_act is missing");
    }
    while (!is_text(activation, squash_name((Squash)choice.activation))) {
        if (++choice.activation == SQUASH_COUNT) {
            return unsupported("hidden_act", activation, "tanh, pade, softsign or hardtanh");
        }
    }
    return elman_family.resolve_shape(&choice, shape);
}

static Status write_decoder(const ModelShape *shape, json_t *object) {
    TRY(json_put(object, "intermediate_size", json_integer(shape->ffn)));
    TRY(json_put(object, "num_attention_heads", json_integer(shape->heads)));
    return json_put(object, "head_dim", json_integer(shape->head_width));
}

static Status write_llama(const ModelShape *shape, json_t *object) {
    const RopeScaling *scaling = &shape->rope_scaling;
    TRY(write_decoder(shape, object));
    TRY(json_put(object, "num_key_value_heads", json_integer(shape->kv_heads)));
    TRY(json_put(object, "hidden_act", json_string("silu")));
    TRY(json_put(object, "rms_norm_eps", json_real(shape->norm_epsilon)));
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

static Status write_tscale(const ModelShape *shape, json_t *object) {
    TRY(write_decoder(shape, object));
    return json_put(object, "attention_window", json_integer(shape->window));
}

static Status write_elman(const ModelShape *shape, json_t *object) {
    TRY(json_put(object, "intermediate_size", json_integer(shape->inner)));
    return json_put(object, "hidden_act", json_string(squash_name(shape->squash)));
}

// How each architecture appears in a config. The keys that all have are not `write`'s to put.
static const struct {
    const char *model_type, *class_name;
    Status (*read)(const json_t *object, ModelShape *shape);
    Status (*write)(const ModelShape *shape, json_t *object);
} SPELLINGS[] = {
    [ARCH_TSCALE] = {"octet_tscale", "TScaleForCausalLM", read_tscale, write_tscale},
    [ARCH_LLAMA] = {"llama", "LlamaForCausalLM", read_llama, write_llama},
    [ARCH_ELMAN] = {"octet_elman", "ElmanForCausalLM", read_elman, write_elman},
};

static Status read_shape(const json_t *object, ModelShape *shape) {
    const json_t *type = value_in(object, "model_type");
    if (type == NULL) {
        return BAD_INPUT("model_type is missing");
    }
    int64_t arch = 0;
    while (!is_text(type, SPELLINGS[arch].model_type)) {
        if (++arch == COUNT_OF(SPELLINGS)) {
            return unsupported("model_type", type, "\"llama\", or one of its own exports");
        }
    }
    const json_t *classes = value_in(object, "architectures");
    if (classes != NULL && !is_text(json_array_get(classes, 0), SPELLINGS[arch].class_name)) {
        return unsupported("architectures", classes, SPELLINGS[arch].class_name);
    }
    return SPELLINGS[arch].read(object, shape);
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
    TRY(json_put(object, "architectures", json_pack("[s]", SPELLINGS[shape->arch].class_name)));
    TRY(json_put(object, "model_type", json_string(SPELLINGS[shape->arch].model_type)));
    TRY(json_put(object, "vocab_size", json_integer(shape->vocab)));
    TRY(json_put(object, "hidden_size", json_integer(shape->width)));
    TRY(json_put(object, "num_hidden_layers", json_integer(shape->layers)));
    TRY(SPELLINGS[shape->arch].write(shape, object));
    TRY(json_put(object, "tie_word_embeddings", json_boolean(shape->tied)));
    TRY(json_put(object, "max_position_embeddings", json_integer(config->context)));
    TRY(hf_config_write_ends(config, object));
    return json_put(object, "octet",
                    json_pack("{s:i, s:b, s:O*}", "export_version", HF_EXPORT_VERSION,
                              "byte_tokens", config->byte_tokens, "settings", config->settings));
}
