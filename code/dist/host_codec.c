#include "dist/host_codec.h"

#include "base/size.h"

// Calls `function` with the kind as a constant, so that each gets loops of its own.
#define FOR_KIND(kind, function, ...)                                                              \
    ((kind) == COMPRESS_BF16   ? function(COMPRESS_BF16, __VA_ARGS__)                              \
     : (kind) == COMPRESS_INT8 ? function(COMPRESS_INT8, __VA_ARGS__)                              \
                               : function(COMPRESS_SIGN, __VA_ARGS__))

NUM_INLINE float measure_block(Compression kind, const float *values) {
    float lanes[BLOCK_LANES] = {0};
    for (int first = 0; first < BLOCK_VALUES; first += BLOCK_LANES) {
        for (int lane = 0; lane < BLOCK_LANES; lane++) {
            lanes[lane] = measures_join(kind, lanes[lane], fabsf(values[first + lane]));
        }
    }
    for (int half = BLOCK_LANES / 2; half > 0; half /= 2) {
        for (int lane = 0; lane < half; lane++) {
            lanes[lane] = measures_join(kind, lanes[lane], lanes[lane + half]);
        }
    }
    return lanes[0];
}

NUM_INLINE void write_codes(Compression kind, const uint32_t *codes, uint8_t *bytes) {
    if (kind == COMPRESS_SIGN) {
        memset(bytes, 0, BLOCK_VALUES / 8);
    }
    for (int i = 0; i < BLOCK_VALUES; i++) {
        if (kind == COMPRESS_SIGN) {
            bytes[i / 8] |= (uint8_t)(codes[i] << i % 8);
        } else if (kind == COMPRESS_INT8) {
            bytes[i] = (uint8_t)codes[i];
        } else {
            ((uint16_t *)bytes)[i] = (uint16_t)codes[i];
        }
    }
}

NUM_INLINE void encode_block(Compression kind, const Encode *op, int64_t block) {
    float values[BLOCK_VALUES];
    for (int i = 0; i < BLOCK_VALUES; i++) {
        values[i] = encode_input(kind, op, block, i);
    }
    const Scale scale = block_scale(kind, measure_block(kind, values));
    const uint32_t key = encode_key(op, block);
    uint32_t codes[BLOCK_VALUES];
    for (int i = 0; i < BLOCK_VALUES; i++) {
        codes[i] = value_encode(kind, scale, values[i], key, i);
    }
    for (int i = 0; op->error != NULL && i < BLOCK_VALUES; i++) {
        op->error[block * BLOCK_VALUES + i] =
            values[i] - value_decode(kind, scale.to_value, codes[i]);
    }
    uint8_t *bytes = op->codes + block * block_bytes(kind);
    block_write_scale(kind, bytes, scale.to_value);
    write_codes(kind, codes, bytes + block_scale_bytes(kind));
}

void host_encode(const Encode *op) {
    for (int64_t block = 0; block < op->blocks; block++) {
        FOR_KIND(op->kind, encode_block, op, block);
    }
}

NUM_INLINE void decode_block(Compression kind, const uint8_t *restrict block, int count,
                             float *restrict values) {
    for (int i = 0; i < count; i++) {
        values[i] = block_read_value(kind, block, i);
    }
}

void host_decode(const Decode *op) {
    for (int64_t first = 0; first < op->count; first += BLOCK_VALUES) {
        FOR_KIND(op->kind, decode_block, op->codes + first / BLOCK_VALUES * block_bytes(op->kind),
                 (int)min_i64(BLOCK_VALUES, op->count - first), op->values + first);
    }
}

void host_blend(const Blend *op) {
    const Blend unaliased = *op;
    for (int64_t at = 0; at < unaliased.count; at++) {
        blend_value(&unaliased, at);
    }
}
