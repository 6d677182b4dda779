// A new model's weights.
#include "gpt/shape/parameters.h"

#include "base/random.h"
#include "base/size.h"

// The log of each token's frequency, with one added to every count.
static void set_log_frequencies(const int64_t *counts, int64_t vocab, float *bias) {
    double total = (double)vocab;
    for (int64_t token = 0; counts != NULL && token < vocab; token++) {
        total += (double)counts[token];
    }
    for (int64_t token = 0; token < vocab; token++) {
        bias[token] = (float)log((counts != NULL ? (double)counts[token] + 1 : 1) / total);
    }
}

static float dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(16)
    for (int64_t i = 0; i < count; i++) {
        sum += a[i] * b[i];
    }
    return sum;
}

// Takes out of `row` its parts along `count` rows that are orthogonal and `length` long.
static void reject(float *row, const float *others, int64_t count, int64_t width, float length) {
    for (const float *other = others; other < others + count * width; other += width) {
        const float along = dot(row, other, width) / (length * length);
        for (int64_t i = 0; i < width; i++) {
            row[i] -= along * other[i];
        }
    }
}

// Gram-Schmidt on a square matrix, with a block of finished rows at a time staying in the cache.
// From normal values it gives every orthogonal matrix the same chance.
static void orthogonalize(float *matrix, int64_t width, float length) {
    enum { BLOCK = 32 };
    for (int64_t first = 0; first < width; first += BLOCK) {
        const int64_t count = min_i64(BLOCK, width - first);
        float *block = matrix + first * width;
        for (int64_t index = 0; index < count; index++) {
            float *row = block + index * width;
            reject(row, block, index, width, length);
            const float factor = length / sqrtf(dot(row, row, width));
            for (int64_t i = 0; i < width; i++) {
                row[i] *= factor;
            }
        }
#pragma omp parallel for if (width > 512)
        for (int64_t row = first + count; row < width; row++) {
            reject(matrix + row * width, block, count, width, length);
        }
    }
}

static void draw(const Parameter *item, uint64_t key, float *values) {
    const int64_t count =
        item->initial_scale != 0 || item->initial_mean != 0 ? item->rows * item->cols : 0;
#pragma omp parallel for if (count > 1 << 20)
    for (int64_t i = 0; i < count; i++) {
        const float unit = item->initial == INITIAL_UNIFORM
                               ? (float)(2 * random_uniform(key, (uint64_t)i) - 1)
                               : random_normal(key, (uint64_t)i);
        values[i] = item->initial_mean + item->initial_scale * unit;
    }
    if (item->initial == INITIAL_ORTHOGONAL) {
        orthogonalize(values, item->cols, item->initial_scale);
    }
}

void parameters_initialize(const ParameterList *list, uint64_t seed, const int64_t *token_counts,
                           float *weights) {
    memset(weights, 0, (size_t)list->floats * sizeof *weights);
    for (int64_t index = 0; index < list->count; index++) {
        const uint64_t key = random_bits(random_bits(seed, RANDOM_WEIGHTS), (uint64_t)index);
        draw(&list->items[index], key, weights + list->items[index].offset);
    }
    const Parameter *bias = parameters_find(list, NO_LAYER, "head_bias");
    if (bias != NULL) {
        set_log_frequencies(token_counts, bias->cols, weights + bias->offset);
    }
}
