#pragma once

#include <stdint.h>

// Sequences of tokens in host memory. Every array is [sequences, length]; a model takes a NULL one
// as zeros.
typedef struct {
    int64_t sequences, length;
    int32_t *tokens;
    int32_t *targets;
    float *weights;  // of each prediction in the loss: 1, or 0 for prompts and padding
    int32_t *starts; // the position in its sequence where the token's document starts, or 0
} Batch;
