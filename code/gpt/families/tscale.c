// The tscale architecture: a decoder in which every matmul's input is normalised or bounded.
#include "gpt/internal.h"

#include "base/memory.h"
#include "base/size.h"
#include "gpt/reference/frame.h"

#include <stdio.h>

static const LinearName LINEARS[DECODER_LINEARS] = {
    [DECODER_HEADS] = {.first = "q", .parameter_count = 4}, // with k, v and gate
    [DECODER_MIX] = {.first = "combine", .parameter_count = 1},
    [DECODER_EXPAND] = {.first = "expand", .parameter_count = 1},
    [DECODER_CONTRACT] = {.first = "contract", .parameter_count = 1},
};

static Status resolve_shape(const ShapeChoice *choice, ModelShape *shape) {
    return shape_parse_dims(choice->dims != NULL ? choice->dims : "e256h2d4w128", shape);
}

static Status spell_shape(const ModelShape *shape, ShapeChoice *choice) {
    free(choice->dims);
    choice->dims = NULL;
    return text_format(&choice->dims, "%s", shape_dims(shape).text);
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
    .shape_keys = "model.dims",
    .resolve_shape = resolve_shape,
    .spell_shape = spell_shape,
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
