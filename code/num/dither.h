// The noise for dithered rounding. It depends only on where a value stands in the computation,
// never on a thread or a rank, so every back end draws the same bits.
#pragma once

#include "num/bits.h"

// The roundings that one stream of noise serves.
typedef enum {
    DITHER_INPUT_GRADIENT,  // dY, for dX
    DITHER_WEIGHT_GRADIENT, // dY, for dW
    DITHER_FIRST_MOMENT,
    DITHER_SECOND_MOMENT,
    DITHER_USES,
} DitherUse;

NUM_INLINE uint64_t dither_mix(uint64_t x) {
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93U;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93U;
    return x ^ (x >> 32);
}

// `step_key` stands for the seed and the step, and `stream` for the layer and the matrix. `row` is
// the token's index in the global batch, or the row of a parameter.
NUM_INLINE uint32_t dither_row_key(uint64_t step_key, uint32_t stream, DitherUse use, int64_t row) {
    const uint64_t product_key = dither_mix(step_key + (uint64_t)stream * DITHER_USES + use);
    return (uint32_t)dither_mix(product_key + (uint64_t)row);
}

// Uniform on 0..65535.
NUM_INLINE uint32_t dither_noise(uint32_t row_key, uint32_t column) {
    const uint32_t x = row_key + column * 0x9e3779b9U;
    return ((x ^ (x >> 15)) * 0x85ebca6bU) >> 16;
}
