// Loops over arrays of floats that several kernels share.
#pragma once

#include "base/size.h"
#include "cpu/packing.h"
#include "cpu/state.h"
#include "num/elementwise.h"

enum { ROWS_PER_TASK = 32 };

// Calls an ALWAYS_INLINE function with `flag` as a constant, so that its loops hold no test of it.
#define SPECIALISED(function, flag, ...)                                                           \
    ((flag) ? function(true, __VA_ARGS__) : function(false, __VA_ARGS__))

typedef float FloatQuad __attribute__((vector_size(16), aligned(4), may_alias));
typedef uint32_t WordQuad __attribute__((vector_size(16), aligned(4), may_alias));

ALWAYS_INLINE float sum_of_lanes(Floats lanes) {
    FloatQuad quad = {lanes[0], lanes[1], lanes[2], lanes[3]};
    for (int lane = 4; lane < VECTOR_LANES; lane += 4) {
        quad += (FloatQuad){lanes[lane], lanes[lane + 1], lanes[lane + 2], lanes[lane + 3]};
    }
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

// The sum of a[i] * b[i], or of a[i] if b is NULL. The order of a float sum is ours to fix, so the
// compiler cannot vectorise this one.
ALWAYS_INLINE float dot(const float *a, const float *b, int64_t count) {
    const int64_t step = (int64_t)2 * VECTOR_LANES;
    Floats sums[2] = {{0}, {0}};
    int64_t i = 0;
    for (; i + step <= count; i += step) {
        for (int64_t half = 0; half < 2; half++) {
            Floats terms = *(const Floats *)(a + i + half * VECTOR_LANES);
            if (b != NULL) {
                terms *= *(const Floats *)(b + i + half * VECTOR_LANES);
            }
            sums[half] += terms;
        }
    }
    float sum = sum_of_lanes(sums[0] + sums[1]);
    for (; i < count; i++) {
        sum += b != NULL ? a[i] * b[i] : a[i];
    }
    return sum;
}

// The largest magnitude; NaN if there is one.
static inline float peak_of(const float *values, int64_t count) {
    uint32_t peak = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint32_t bits = magnitude_bits(values[i]);
        peak = bits > peak ? bits : peak;
    }
    return float_from_bits(peak);
}

static inline void raise_peaks(float *peaks, const float *values, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        peaks[i] = peak_with(peaks[i], values[i] * factor);
    }
}

static inline void fill(float *values, float value, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        values[i] = value;
    }
}

// Passes over NaN, which the exponentials of a softmax carry on. clang cannot vectorise a reduction
// of such maxima, so each lane keeps its own.
static inline float largest_of(const float *values, int64_t count) {
    float lanes[VECTOR_LANES];
    fill(lanes, -INFINITY, VECTOR_LANES);
    int64_t i = 0;
    for (; i + VECTOR_LANES <= count; i += VECTOR_LANES) {
#pragma omp simd
        for (int lane = 0; lane < VECTOR_LANES; lane++) {
            lanes[lane] = values[i + lane] > lanes[lane] ? values[i + lane] : lanes[lane];
        }
    }
    float largest = -INFINITY;
    for (int lane = 0; lane < VECTOR_LANES; lane++) {
        largest = lanes[lane] > largest ? lanes[lane] : largest;
    }
    for (; i < count; i++) {
        largest = values[i] > largest ? values[i] : largest;
    }
    return largest;
}

// out = values * factor; they may be the same array.
static inline void scale_into(float *out, const float *values, float factor, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        out[i] = values[i] * factor;
    }
}

static inline void multiply_by(float *values, const float *factors, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        values[i] *= factors[i];
    }
}

static inline void add_scaled(float *to, const float *terms, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        to[i] += terms[i] * factor;
    }
}

ALWAYS_INLINE void transpose_4x4(Word *to, int64_t to_stride, const Word *from, int64_t stride) {
    const WordQuad a = *(const WordQuad *)from;
    const WordQuad b = *(const WordQuad *)(from + stride);
    const WordQuad c = *(const WordQuad *)(from + 2 * stride);
    const WordQuad d = *(const WordQuad *)(from + 3 * stride);
#ifdef __clang__
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, (WordQuad){__VA_ARGS__})
#endif
    const WordQuad ab_low = SHUFFLE(a, b, 0, 4, 1, 5);
    const WordQuad cd_low = SHUFFLE(c, d, 0, 4, 1, 5);
    const WordQuad ab_high = SHUFFLE(a, b, 2, 6, 3, 7);
    const WordQuad cd_high = SHUFFLE(c, d, 2, 6, 3, 7);
    *(WordQuad *)to = SHUFFLE(ab_low, cd_low, 0, 1, 4, 5);
    *(WordQuad *)(to + to_stride) = SHUFFLE(ab_low, cd_low, 2, 3, 6, 7);
    *(WordQuad *)(to + 2 * to_stride) = SHUFFLE(ab_high, cd_high, 0, 1, 4, 5);
    *(WordQuad *)(to + 3 * to_stride) = SHUFFLE(ab_high, cd_high, 2, 3, 6, 7);
#undef SHUFFLE
}

// to[col][row] = from[row][col]
static void transpose(Word *to, int64_t to_stride, const Word *from, int64_t stride, int64_t rows,
                      int64_t cols) {
    const int64_t whole_rows = rows / 4 * 4;
    const int64_t whole_cols = cols / 4 * 4;
    for (int64_t col = 0; col < whole_cols; col += 4) {
        for (int64_t row = 0; row < whole_rows; row += 4) {
            transpose_4x4(to + col * to_stride + row, to_stride, from + row * stride + col, stride);
        }
    }
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t col = row < whole_rows ? whole_cols : 0; col < cols; col++) {
            to[col * to_stride + row] = from[row * stride + col];
        }
    }
}
