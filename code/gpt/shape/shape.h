// The shape of a model: all that is needed to lay out its parameters and to run it.
#pragma once

#include "base/error.h"
#include "ops/recurrence.h"

#include <stdbool.h>
#include <stdint.h>

// gpt/shape/family.h describes each.
typedef enum { ARCH_TSCALE, ARCH_LLAMA, ARCH_ELMAN } Arch;

enum { MOST_WIDTH = 1 << 16, MOST_FFN = 1 << 20, MOST_HEADS = 512, MOST_LAYERS = 4096 };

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
    bool tied;                // the embedding is the output layer too
    RopeScaling rope_scaling; // llama
    int64_t inner;            // elman: the width of the state
    Squash squash;            // elman
} ModelShape;

enum { SHAPE_AUTO = -1 };

// The [model] settings of a shape, as a user gives them. Each may be SHAPE_AUTO, and is so if it
// does not apply to the architecture.
typedef struct {
    int arch;   // an Arch
    char *dims; // owned; NULL for auto
    int64_t width, layers, heads, kv_heads, head_width, ffn, inner;
    int activation; // a Squash
    int tied;
    double norm_epsilon, rope_theta;
    double rope_factor, rope_low_freq_factor, rope_high_freq_factor;
    int64_t rope_original_context;
} ShapeChoice;

static inline int64_t count_or_default(int64_t count, int64_t fallback) {
    return count == SHAPE_AUTO ? fallback : count;
}

// Refuses a size that is no multiple, or is too large, and names the nearest good values.
Status shape_check_count(const char *name, int64_t count, int64_t multiple, int64_t most);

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
