// The [model] settings as a ModelShape, and back.

#include "base/memory.h"
#include "base/size.h"
#include "train/settings_table.h"

static const char DEFAULT_DIMS[] = "e256h2d4w128";

static int64_t count_or(int64_t count, int64_t fallback) {
    return count == SETTING_AUTO ? fallback : count;
}

static double number_or(double number, double fallback) {
    return number == SETTING_AUTO ? fallback : number;
}

static Status llama_shape(const Settings *settings, ModelShape *shape) {
    const LlamaSettings *llama = &settings->model.llama;
    const int64_t width = count_or(llama->width, 256);
    const int64_t heads = count_or(llama->heads, ceil_div(width, count_or(llama->head_width, 64)));
    const int64_t even_share = llama->heads != SETTING_AUTO ? width / heads : 64;
    *shape = (ModelShape){
        .arch = ARCH_LLAMA,
        .width = width,
        .layers = count_or(llama->layers, 4),
        .heads = heads,
        .kv_heads = count_or(llama->kv_heads, heads),
        .head_width = count_or(llama->head_width, even_share),
        .ffn = count_or(llama->ffn, round_up(8 * width / 3, 64)),
        .rope_theta = number_or(llama->rope_theta, 10000),
        .norm_epsilon = number_or(llama->norm_epsilon, 1e-5),
        .tied = llama->tied == true,
    };
    if (llama->rope_factor > 0) {
        shape->rope_scaling = (RopeScaling){
            .factor = llama->rope_factor,
            .low_freq_factor = number_or(llama->rope_low_freq_factor, 1),
            .high_freq_factor = number_or(llama->rope_high_freq_factor, 4),
            .original_max_position_embeddings = count_or(llama->rope_original_context, 8192),
        };
        if (shape->rope_scaling.high_freq_factor <= shape->rope_scaling.low_freq_factor) {
            return BAD_INPUT("rope_high_freq_factor must be above rope_low_freq_factor");
        }
    }
    return shape_check_llama(shape);
}

// Whether the setting is one of those that make up a ModelShape.
static bool is_of_shape(const Setting *setting) {
    return setting->offset < offsetof(Settings, model.context);
}

static Status check_value(const char *key, const char *asked, const char *actual,
                          const char *owner) {
    if (strcmp(asked, "auto") == 0 || strcmp(asked, actual) == 0) {
        return STATUS_OK;
    }
    if (strcmp(actual, "auto") == 0) {
        return BAD_INPUT("%s does not apply to %s", key, owner);
    }
    return BAD_INPUT("%s is %s, but %s has %s, and a shape cannot change", key, asked, owner,
                     actual);
}

static Status check_setting(const Setting *setting, const Settings *asked, const Settings *actual,
                            const char *owner) {
    char *asked_text;
    char *actual_text;
    TRY(setting_format(setting, asked, &asked_text));
    Status status = setting_format(setting, actual, &actual_text);
    if (status == STATUS_OK) {
        status = check_value(setting->key, asked_text, actual_text, owner);
    }
    free(asked_text);
    free(actual_text);
    return status;
}

Status settings_check_shape(const Settings *settings, const ModelShape *shape, const char *owner) {
    // The same dims may be spelt in many ways.
    Settings asked = *settings;
    DimsText dims;
    if (asked.model.dims != NULL) {
        ModelShape parsed;
        TRY(shape_parse_dims(asked.model.dims, &parsed));
        dims = shape_dims(&parsed);
        asked.model.dims = dims.text;
    }
    Settings actual;
    Status status = settings_load(NULL, NULL, &actual);
    if (status == STATUS_OK) {
        status = settings_adopt_shape(&actual, shape);
    }
    for (const Setting *setting = SETTINGS; status == STATUS_OK && is_of_shape(setting);
         setting++) {
        status = check_setting(setting, &asked, &actual, owner);
    }
    settings_destroy(&actual);
    return status;
}

Status settings_shape(const Settings *settings, int64_t vocab, ModelShape *shape) {
    const bool llama = settings->model.arch == ARCH_LLAMA;
    const char *dims = settings->model.dims != NULL ? settings->model.dims : DEFAULT_DIMS;
    const Status status = llama ? llama_shape(settings, shape) : shape_parse_dims(dims, shape);
    if (status != STATUS_OK) {
        error_prefix("[model]");
        return status;
    }
    shape->vocab = vocab;
    return settings_check_shape(
        settings, shape,
        llama ? "this llama model" : "a tscale model; use model.dims, or set model.arch = llama");
}

Status settings_adopt_shape(Settings *settings, const ModelShape *shape) {
    settings->model.arch = (int)shape->arch;
    if (shape->arch == ARCH_TSCALE) {
        return settings_set(settings, "model.dims", shape_dims(shape).text);
    }
    const RopeScaling *scaling = &shape->rope_scaling;
    const bool scaled = scaling->factor > 0;
    settings->model.llama = (LlamaSettings){
        .width = shape->width,
        .layers = shape->layers,
        .heads = shape->heads,
        .kv_heads = shape->kv_heads,
        .head_width = shape->head_width,
        .ffn = shape->ffn,
        .tied = shape->tied,
        .norm_epsilon = shape->norm_epsilon,
        .rope_theta = shape->rope_theta,
        .rope_factor = scaling->factor,
        .rope_low_freq_factor = scaled ? scaling->low_freq_factor : SETTING_AUTO,
        .rope_high_freq_factor = scaled ? scaling->high_freq_factor : SETTING_AUTO,
        .rope_original_context = scaled ? scaling->original_max_position_embeddings : SETTING_AUTO,
    };
    return STATUS_OK;
}
