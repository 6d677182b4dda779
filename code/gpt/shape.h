// The shape of a model: all that is needed to lay out its parameters and to run it.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

typedef enum { ARCH_TSCALE } Arch;

typedef struct {
    Arch arch;
    int64_t vocab;
    int64_t width; // of the residual stream
    int64_t layers;
    int64_t heads, head_width;
    int64_t ffn;    // the feed-forward width
    int64_t window; // the widest attention window
} ModelShape;

// Reads a tscale shape such as "e256h2d4w128", all but its vocabulary. Refuses an impossible one,
// and names the nearest good values.
Status shape_parse_dims(const char *dims, ModelShape *shape);

typedef struct {
    char text[80];
} DimsText;

// The inverse of shape_parse_dims.
DimsText shape_dims(const ModelShape *shape);
