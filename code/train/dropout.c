#include "train/dropout.h"

#include "base/random.h"

static uint64_t step_key(const Dropout *dropout, RandomUse use, int64_t step) {
    return random_bits(random_bits(dropout->seed, use), (uint64_t)step);
}

void dropout_tokens(const Dropout *dropout, int64_t step, int64_t first_token, int32_t dropped_id,
                    const Batch *batch) {
    const uint64_t key = step_key(dropout, RANDOM_TOKEN_DROP, step);
    for (int64_t i = 0; i < batch->sequences * batch->length; i++) {
        if (random_uniform(key, (uint64_t)(first_token + i)) < dropout->token_drop) {
            batch->tokens[i] = dropped_id;
        }
    }
}

void dropout_channels(const Dropout *dropout, int64_t step, int64_t width, float *mask) {
    const uint64_t key = step_key(dropout, RANDOM_CHANNEL_DROP, step);
    const float kept = (float)(1 / (1 - dropout->channel_drop));
    for (int64_t i = 0; i < width; i++) {
        mask[i] = random_uniform(key, (uint64_t)i) < dropout->channel_drop ? 0 : kept;
    }
}
