// How evenly the backward kernels' blocks would load a card.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "ops/attention.h"

typedef struct {
    int64_t tiles; // that warps multiply, in all; each takes as many mma instructions as another
    int64_t most;  // of any one multiprocessor
} AttentionLoad;

// Runs the sweeps of the 16-bit kernel for dK and dV, or for dQ, at a width of 128 and without
// documents. Each block in turn goes to the multiprocessor that has had the least work.
AttentionLoad attention_load(const AttentionShape *shape, bool of_keys, int multiprocessors);

#ifdef __cplusplus
}
#endif
