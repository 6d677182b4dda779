// The shape of a model: all that is needed to lay out its parameters and to run it.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

typedef enum { ARCH_TSCALE, ARCH_LLAMA } Arch;

// Llama 3's stretching of RoPE's long wavelengths, under the names of its config.json.
typedef struct {
    double factor; // 0 for none
    double low_freq_factor, high_freq_factor;
    int64_t original_max_position_embeddings;
} RopeScaling;

typedef struct {
    Arch arch;
    int64_t vocab;
    int64_t width; // of the residual stream
    int64_t layers;
    int64_t heads, kv_heads, head_width;
    int64_t ffn; // the feed-forward width
    double rope_theta;
    double norm_epsilon;
    int64_t window;           // tscale: the widest attention window
    bool tied;                // llama: the embedding is the output layer too
    RopeScaling rope_scaling; // llama
} ModelShape;

// Refuses an impossible llama shape, all but its vocabulary, and names the nearest good values.
Status shape_check_llama(const ModelShape *shape);

// A RoPE frequency, in radians a position, after the shape's scaling.
double shape_rope_frequency(const ModelShape *shape, double plain);

// Reads a tscale shape such as "e256h2d4w128", all but its vocabulary. Refuses an impossible one,
// and names the nearest good values.
Status shape_parse_dims(const char *dims, ModelShape *shape);

typedef struct {
    char text[80];
} DimsText;

// The inverse of shape_parse_dims.
DimsText shape_dims(const ModelShape *shape);
