// Token and channel drop. The draws depend only on the seed, the step and the place.
#pragma once

#include "ops/batch.h"

typedef struct {
    uint64_t seed;
    double token_drop, channel_drop; // chances
} Dropout;

// Replaces some input tokens by `dropped_id`. `first_token` is where the batch starts in the
// global one.
void dropout_tokens(const Dropout *dropout, int64_t step, int64_t first_token, int32_t dropped_id,
                    const Batch *batch);

// Fills `mask`, [width], with zeros and with the factor that keeps its mean at one.
void dropout_channels(const Dropout *dropout, int64_t step, int64_t width, float *mask);
