// The tscale architecture: a decoder in which every matmul's input is normalised or bounded.
#include "base/size.h"
#include "gpt/blocks/blocks.h"
#include "gpt/reference/frame.h"
#include "gpt/shape/family.h"

#include <stdio.h>

// The first sixth of the layers look only at the previous token. The rest alternate between a short
// window that favours recent tokens and the full one.
static void add_layer(Structure *model, const ModelShape *shape, int64_t layer) {
    AttentionOptions attention = {shape->heads,      shape->kv_heads,
                                  shape->head_width, shape->window,
                                  .null_slot = true, .scale = 0.5F / sqrtf(GROUP_WIDTH)};
    if (shape->layers == 1) {
        attention.slope = 0.1F;
    } else if (layer < 2 * max_i64(1, shape->layers / 12)) {
        attention.window = 1;
    } else if (layer % 2 == 0) {
        attention.window = min_i64(64, shape->window);
        attention.slope = 0.5F;
    }
    add_gated_attention(model, NORM_GROUPS, attention);
    add_mlp(model, NORM_GROUPS, ACTIVATION_NORM_RELU, shape->ffn);
}

// The name in checkpoints, and the initial values and their scale.
static const TensorSpec TENSORS[ROLES] = {
    [ROLE_EMBEDDING] = {"embed", INITIAL_NORMAL, .scale = 1},
    [ROLE_QUERY] = {"q", INITIAL_NORMAL, .scale = 0.5F},
    [ROLE_KEY] = {"k", INITIAL_NORMAL, .scale = 0.5F},
    [ROLE_VALUE] = {"v", INITIAL_NORMAL, .scale = 0.5F},
    [ROLE_ATTENTION_GATE] = {"gate", INITIAL_NORMAL, .scale = 0.5F},
    [ROLE_ATTENTION_OUT] = {"combine", INITIAL_CONSTANT, .scale = 0},
    [ROLE_MLP_UP] = {"expand", INITIAL_NORMAL, .scale = 0.5F},
    [ROLE_MLP_DOWN] = {"contract", INITIAL_CONSTANT, .scale = 0},
    [ROLE_HEAD] = {"head", INITIAL_NORMAL, .scale = 0.5F},
    [ROLE_HEAD_BIAS] = {"head_bias", INITIAL_LOG_FREQUENCIES, .scale = 1},
};

extern const char modeling_tscale[]; // the text of modeling_tscale.py, which the build supplies

// model.dims gives the sizes, so none has a setting or a default of its own.
static const Field FIELDS[] = {
    {FIELD(width), .hf_key = "hidden_size"},
    {FIELD(layers), .hf_key = "num_hidden_layers"},
    {FIELD(ffn), .hf_key = "intermediate_size"},
    {FIELD(heads), .hf_key = "num_attention_heads"},
    {FIELD(head_width), .hf_key = "head_dim"},
    {FIELD(window), .hf_key = "attention_window"},
    {FIELD(kv_heads), .fallback = SHAPE_AUTO},
    {FIELD(rope_theta), .fallback = 500000},
    {FIELD(norm_epsilon), .fallback = GROUP_EPSILON},
};

static void derive(ModelShape *shape) {
    shape->kv_heads = shape->heads;
}

// Sizes from a config.json go through dims, so that they are held to the same rules.
static Status check(const ModelShape *shape) {
    ModelShape spelt;
    TRY(shape_set_dims(&spelt, shape_dims(shape).text));
    return spelt.head_width == shape->head_width && spelt.ffn == shape->ffn
               ? STATUS_OK
               : BAD_INPUT("head_dim and intermediate_size are not those of a tscale model");
}

static DimsText describe_shape(const ModelShape *shape) {
    DimsText words;
    snprintf(words.text, sizeof words.text, "tscale %.60s", shape_dims(shape).text);
    return words;
}

const Family tscale_family = {
    .name = "tscale",
    .hf = {"octet_tscale", "TScaleForCausalLM", .module_file = "modeling_tscale.py",
           .config_class = "TScaleConfig", .source = modeling_tscale},
    .fields = FIELDS,
    .field_count = COUNT_OF(FIELDS),
    .default_dims = "e256h2d4w128",
    .shape_keys = "model.dims",
    .rate_follows_size = true,
    .derive = derive,
    .check = check,
    .describe_shape = describe_shape,
    .tensors = TENSORS,
    .layer_prefix = "layers.",
    .add_layer = add_layer,
    .last_norm = NORM_GROUPS,
    .reach = REACH_WINDOW,
    .unit_weights = true,
    .takes_dropout = true,
    .even_queries = true,
    .reference = &tscale_reference,
};
