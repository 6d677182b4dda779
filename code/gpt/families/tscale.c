// The tscale architecture: a decoder in which every matmul's input is normalised or bounded.
#include "gpt/internal.h"

#include "base/size.h"
#include "gpt/reference/frame.h"

#include <stdio.h>

static const LinearName LINEARS[DECODER_LINEARS] = {
    [DECODER_HEADS] = {.first = "q", .parameter_count = 4}, // with k, v and gate
    [DECODER_MIX] = {.first = "combine", .parameter_count = 1},
    [DECODER_EXPAND] = {.first = "expand", .parameter_count = 1},
    [DECODER_CONTRACT] = {.first = "contract", .parameter_count = 1},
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

static void add_parameters(ParameterList *list, const ModelShape *shape) {
    const int64_t width = shape->width;
    const int64_t attention = shape->heads * shape->head_width;
    list->layer_prefix = "layers.";
    parameters_add(list, NO_LAYER, "embed", parameter_table(shape->vocab + 1, width, 1));
    for (int64_t layer = 0; layer < shape->layers; layer++) {
        parameters_add(list, layer, "q", parameter_matrix(attention, width, 0.5F));
        parameters_add(list, layer, "k", parameter_matrix(attention, width, 0.5F));
        parameters_add(list, layer, "v", parameter_matrix(attention, width, 0.5F));
        parameters_add(list, layer, "gate", parameter_matrix(attention, width, 0.5F));
        parameters_add(list, layer, "combine",
                       parameter_matrix(width, COMBINE_WAYS * attention, 0));
        parameters_add(list, layer, "expand", parameter_matrix(shape->ffn, width, 0.5F));
        parameters_add(list, layer, "contract", parameter_matrix(width, shape->ffn, 0));
    }
    parameters_add(list, NO_LAYER, "head", parameter_table(shape->vocab, width, 0.5F));
    parameters_add(list, NO_LAYER, "head_bias",
                   (Parameter){.rows = 1, .cols = shape->vocab, .is_vector = true});
}

// The first sixth of the layers look only at the previous token. The rest alternate between a short
// window that favours recent tokens and the full one.
static AttentionShape attention(const ModelPlan *plan, int64_t layer) {
    const ModelShape *shape = &plan->shape;
    AttentionShape options = {
        .window = shape->window,
        .null_slot = true,
        .scale = 0.5F / sqrtf(GROUP_WIDTH),
    };
    if (shape->layers == 1) {
        options.slope = 0.1F;
    } else if (layer < 2 * max_i64(1, shape->layers / 12)) {
        options.window = 1;
    } else if (layer % 2 == 0) {
        options.window = min_i64(64, shape->window);
        options.slope = 0.5F;
    }
    return options;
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
    .add_parameters = add_parameters,
    .reach = REACH_WINDOW,
    .unit_weights = true,
    .takes_dropout = true,
    .group_norms = true,
    .layers = &decoder_layers,
    .linears = LINEARS,
    .linear_count = DECODER_LINEARS,
    .reference = &tscale_reference,
    .gated = true,
    .activation = ACTIVATION_NORM_RELU,
    .attention = attention,
};
