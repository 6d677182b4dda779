// The elman architecture: the gated Elman recurrent network known as E1.
#include "base/size.h"
#include "gpt/blocks/blocks.h"
#include "gpt/reference/frame.h"
#include "gpt/shape/family.h"

#include <stdio.h>

static void add_layer(Structure *model, const ModelShape *shape, int64_t layer) {
    (void)layer;
    add_recurrence(model, NORM_LAYER, shape->squash, shape->inner);
}

// The name in checkpoints, and the initial values and their scale. A state shrinks by a tenth at
// each step to begin with, in every direction alike.
static const TensorSpec TENSORS[ROLES] = {
    [ROLE_EMBEDDING] = {"embed", INITIAL_NORMAL, .scale = 0.02F},
    [ROLE_MIXER_GAIN] = {"norm.gain", INITIAL_CONSTANT, 1, .bias_name = "norm.bias"},
    [ROLE_RECURRENT_IN] = {"w_in", INITIAL_UNIFORM, .scale = 1},
    [ROLE_RECURRENT_DRIVE] = {"w_x", INITIAL_UNIFORM, .scale = 1},
    [ROLE_RECURRENT_STATE] = {"w_h", INITIAL_ORTHOGONAL, .scale = 0.9F},
    [ROLE_RECURRENT_BIAS] = {"b", INITIAL_CONSTANT, .scale = 0},
    [ROLE_RECURRENT_OUT] = {"w_out", INITIAL_UNIFORM, .scale = 1},
    [ROLE_LAST_GAIN] = {"norm.gain", INITIAL_CONSTANT, 1, .bias_name = "norm.bias"},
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

const Family elman_family = {
    .name = "elman",
    .hf = {"octet_elman", .class_name = "ElmanForCausalLM"},
    .fields = FIELDS,
    .field_count = COUNT_OF(FIELDS),
    .shape_keys = "model.width, layers, inner and activation",
    .derive = derive,
    .describe_shape = describe_shape,
    .tensors = TENSORS,
    .layer_prefix = "layers.",
    .add_layer = add_layer,
    .last_norm = NORM_LAYER,
    .reach = REACH_ALL,
    .reference = &elman_reference,
};
