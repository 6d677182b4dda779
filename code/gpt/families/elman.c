// The elman architecture: the gated Elman recurrent network known as E1.
#include "gpt/internal.h"

#include "base/size.h"
#include "gpt/reference/frame.h"

#include <stdio.h>

static const LinearName LINEARS[RECURRENT_LINEARS] = {
    [RECURRENT_IN] = {"w_in", 1, .gain = "norm.gain", .bias = "norm.bias"},
    [RECURRENT_DRIVE] = {"w_x", .parameter_count = 1},
    [RECURRENT_STATE] = {"w_h", 1, .recurrent = true},
    [RECURRENT_OUT] = {"w_out", .parameter_count = 1},
};

// The member, its setting, its default, and its key in config.json.
static const Field FIELDS[] = {
    {FIELD(width), "width", 256, "hidden_size", .multiple = 32, MOST_WIDTH},
    {FIELD(layers), "layers", 4, "num_hidden_layers", .multiple = 1, MOST_LAYERS},
    {FIELD(inner), "inner", SHAPE_AUTO, "intermediate_size", .multiple = 32, MOST_RECURRENT_WIDTH},
    {FIELD(squash), "activation", SQUASH_TANH, "hidden_act"},
    {FIELD(norm_epsilon), NULL, 1e-5},
    {FIELD(tied), NULL, true},
};

static void derive(ModelShape *shape) {
    shape->inner = shape->inner == SHAPE_AUTO ? shape->width : shape->inner;
}

static DimsText describe_shape(const ModelShape *shape) {
    DimsText words;
    snprintf(words.text, sizeof words.text, "elman, width %d, %d layers, inner %d, %s",
             (int)shape->width, (int)shape->layers, (int)shape->inner, squash_name(shape->squash));
    return words;
}

static Parameter projection(int64_t rows, int64_t cols) {
    Parameter matrix = parameter_matrix(rows, cols, 1 / sqrtf((float)cols));
    matrix.initial = INITIAL_UNIFORM;
    return matrix;
}

static void add_norm(ParameterList *list, int64_t layer, int64_t width) {
    parameters_add(list, layer, "norm.gain", parameter_vector(width, 1));
    parameters_add(list, layer, "norm.bias", parameter_vector(width, 0));
}

// A state shrinks by a tenth at each step to begin with, in every direction alike.
static void add_parameters(ParameterList *list, const ModelShape *shape) {
    Parameter feedback = parameter_matrix(shape->inner, shape->inner, 0.9F);
    feedback.initial = INITIAL_ORTHOGONAL;
    list->layer_prefix = "layers.";
    parameters_add(list, NO_LAYER, "embed", parameter_table(shape->vocab, shape->width, 0.02F));
    for (int64_t layer = 0; layer < shape->layers; layer++) {
        add_norm(list, layer, shape->width);
        parameters_add(list, layer, "w_in", projection(2 * shape->inner, shape->width));
        parameters_add(list, layer, "w_x", projection(shape->inner, shape->inner));
        parameters_add(list, layer, "w_h", feedback);
        parameters_add(list, layer, "b", parameter_vector(shape->inner, 0));
        parameters_add(list, layer, "w_out", projection(shape->width, shape->inner));
    }
    add_norm(list, NO_LAYER, shape->width);
}

const Family elman_family = {
    .name = "elman",
    .hf = {"octet_elman", .class_name = "ElmanForCausalLM"},
    .fields = FIELDS,
    .field_count = COUNT_OF(FIELDS),
    .shape_keys = "model.width, layers, inner and activation",
    .derive = derive,
    .describe_shape = describe_shape,
    .add_parameters = add_parameters,
    .reach = REACH_ALL,
    .layers = &recurrent_layers,
    .linears = LINEARS,
    .linear_count = RECURRENT_LINEARS,
    .head = {.gain = "norm.gain", .bias = "norm.bias"},
    .reference = &elman_reference,
};
