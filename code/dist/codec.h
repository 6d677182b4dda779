// How values travel between ranks: in blocks of 128, each a scale and then a code for every value.
// The formulas are written once, for C and for CUDA, and give the same bits in both.
//
//     bf16   no scale    128 values rounded to nearest
//     int8   fp32 scale  128 dithered bytes, the largest magnitude being 127
//     sign   bf16 scale  128 bits, set for a negative value; the scale is their mean magnitude
//
// A value that is not finite makes its block's scale so, or else stays as it is.
#pragma once

#include "dist/options.h"
#include "num/dither.h"
#include "num/scale.h"

#include <stddef.h>

// Lane l measures values l, l + 32... of a block, and then the lanes are folded by halves.
enum { BLOCK_VALUES = 128, BLOCK_LANES = 32 };

NUM_INLINE int block_scale_bytes(Compression kind) {
    return kind == COMPRESS_INT8 ? 4 : kind == COMPRESS_SIGN ? 2 : 0;
}

NUM_INLINE int code_bits(Compression kind) {
    return kind == COMPRESS_INT8 ? 8 : kind == COMPRESS_SIGN ? 1 : kind == COMPRESS_BF16 ? 16 : 32;
}

NUM_INLINE int64_t block_bytes(Compression kind) {
    return block_scale_bytes(kind) + BLOCK_VALUES * code_bits(kind) / 8;
}

// A block's measure is the peak of its magnitudes under int8, and their sum under sign.
NUM_INLINE float measures_join(Compression kind, float a, float b) {
    return kind == COMPRESS_SIGN ? a + b : peak_with(a, b);
}

// With the mean magnitude as their scale, signs are orthogonal to their error. Once that is fed
// back they keep the gradient's mean square, by which the optimizers divide.
NUM_INLINE Scale block_scale(Compression kind, float measure) {
    if (kind != COMPRESS_SIGN) {
        return scale_for_peak(kind == COMPRESS_INT8 ? FORMAT_INT8 : FORMAT_BF16, measure);
    }
    const Scale scale = {1, format_round(FORMAT_BF16, measure / BLOCK_VALUES)};
    return scale;
}

// `key` is the block's dither_row_key, and `index` the value's place in the block.
NUM_INLINE uint32_t value_encode(Compression kind, Scale scale, float value, uint32_t key,
                                 int index) {
    if (kind == COMPRESS_INT8) {
        const uint32_t noise = dither_noise(key, (uint32_t)index);
        return format_encode(FORMAT_INT8,
                             format_round_dithered(FORMAT_INT8, value * scale.to_code, noise));
    }
    return kind == COMPRESS_SIGN ? (uint32_t)(value < 0) : format_from_float(FORMAT_BF16, value);
}

NUM_INLINE float value_decode(Compression kind, float to_value, uint32_t code) {
    if (kind == COMPRESS_SIGN) {
        return code != 0 ? -to_value : to_value;
    }
    return kind == COMPRESS_INT8 ? format_decode(FORMAT_INT8, code) * to_value
                                 : format_decode(FORMAT_BF16, code);
}

// Blocks start on a multiple of the size of their scale and of their codes.
NUM_INLINE void block_write_scale(Compression kind, uint8_t *block, float to_value) {
    if (kind == COMPRESS_INT8) {
        *(float *)block = to_value;
    } else if (kind == COMPRESS_SIGN) {
        *(uint16_t *)block = (uint16_t)format_encode(FORMAT_BF16, to_value);
    }
}

NUM_INLINE float block_read_value(Compression kind, const uint8_t *block, int index) {
    const uint8_t *codes = block + block_scale_bytes(kind);
    if (kind == COMPRESS_SIGN) {
        const float to_value = format_decode(FORMAT_BF16, *(const uint16_t *)block);
        return value_decode(kind, to_value, (uint32_t)codes[index / 8] >> index % 8 & 1);
    }
    return kind == COMPRESS_INT8 ? value_decode(kind, *(const float *)block, codes[index])
                                 : value_decode(kind, 1, ((const uint16_t *)codes)[index]);
}

// Compresses `blocks` blocks: of `values`, or else of the sum of some ranks' blocks.
typedef struct {
    Compression kind;
    int64_t blocks;
    const float *values; // [count], and zeros after that
    int64_t count;
    const uint8_t *terms; // [term_count][blocks], added in that order
    int64_t term_count;
    float *error; // NULL, or [blocks * 128]: is added first, and becomes what the codes miss
    uint64_t key; // of the dither
    uint8_t *codes;
} Encode;

// What goes into the code of one value.
NUM_INLINE float encode_input(Compression kind, const Encode *op, int64_t block, int index) {
    const int64_t at = block * BLOCK_VALUES + index;
    float value = at < op->count ? op->values[at] : 0;
    for (int64_t term = 0; term < op->term_count; term++) {
        const uint8_t *codes = op->terms + (term * op->blocks + block) * block_bytes(kind);
        value += block_read_value(kind, codes, index);
    }
    return op->error != NULL ? value + op->error[at] : value;
}

NUM_INLINE uint32_t encode_key(const Encode *op, int64_t block) {
    return dither_row_key(op->key, 0, DITHER_WEIGHT_GRADIENT, block);
}

typedef struct {
    Compression kind;
    const uint8_t *codes;
    float *values; // [count]
    int64_t count;
} Decode;

// out = x_factor * x + y_factor * y, over `count` floats. `out` may be either of them.
typedef struct {
    float *out;
    const float *x, *y;
    float x_factor, y_factor;
    int64_t count;
} Blend;

NUM_INLINE void blend_value(const Blend *op, int64_t at) {
    op->out[at] = op->x_factor * op->x[at] + op->y_factor * op->y[at];
}
