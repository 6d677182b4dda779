// A model's parameters: their names, shapes and initial values, and their places in one flat array
// of floats. Weights and gradients both use that layout, on the host and on a device.
#pragma once

#include "gpt/shape/shape.h"

enum { NO_LAYER = -1 };

// How initial values are drawn, before they are scaled and the mean is added.
typedef enum {
    INITIAL_NORMAL,
    INITIAL_UNIFORM,    // from -1 to 1
    INITIAL_ORTHOGONAL, // for a square matrix, with no mean
} Initial;

typedef struct {
    char name[64];      // as in checkpoints
    int64_t rows, cols; // [out, in]; a vector has one row
    int64_t offset;     // in floats
    int64_t layer;      // or NO_LAYER
    bool is_vector;
    bool trained;
    bool row_per_token; // a row for each token of the vocabulary, as in `embed` and `head`
    Initial initial;
    float initial_mean, initial_scale;
} Parameter;

typedef struct {
    Parameter *items; // in the order of their offsets
    int64_t count;
    int64_t floats;           // the length of the flat array, with gaps for alignment
    int64_t trained;          // the number of trained values: the model's "parameter count"
    const char *layer_prefix; // what comes before a layer's number in a name
    const Parameter *embedding;
    const Parameter *head; // the embedding itself if they are tied
} ParameterList;

Status parameters_create(const ModelShape *shape, ParameterList *list);
void parameters_destroy(ParameterList *list);

// NULL if there is none. `name` has no layer prefix: parameters_find(list, 3, "q") is "layers.3.q".
const Parameter *parameters_find(const ParameterList *list, int64_t layer, const char *name);

// Moves each layer's parameters onto those of the first, which have the same shapes.
void parameters_overlay_layers(ParameterList *list);

// Stops some parameters from being trained. `frozen` is NULL, or a list with commas of layers
// ("3"), ranges of layers ("0-11"), "embed", and "head", which includes the last norm.
Status parameters_freeze(ParameterList *list, const char *frozen);

// Fills a flat array with the initial weights for a seed. A model that has an output bias sets it
// from `token_counts`, [vocab], which may be NULL when all tokens are equally likely.
void parameters_initialize(const ParameterList *list, uint64_t seed, const int64_t *token_counts,
                           float *weights);

// What an architecture lists its parameters with. `name` has no layer prefix.
void parameters_add(ParameterList *list, int64_t layer, const char *name, Parameter parameter);

// Trained parameters with normal initial values; a table has a row for each token.
Parameter parameter_matrix(int64_t rows, int64_t cols, float initial_scale);
Parameter parameter_table(int64_t rows, int64_t cols, float initial_scale);
Parameter parameter_vector(int64_t cols, float initial_value);
