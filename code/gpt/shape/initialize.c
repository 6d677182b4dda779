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

static float scale_of(const ParameterList *list, const Parameter *item) {
    switch (item->spec.initial) {
    case INITIAL_RESIDUAL: return item->spec.scale / sqrtf(2 * (float)list->layers);
    case INITIAL_UNIFORM: return item->spec.scale / sqrtf((float)item->cols);
    default: return item->spec.scale;
    }
}

static float draw(Initial initial, uint64_t key, uint64_t index) {
    switch (initial) {
    case INITIAL_CONSTANT: return 1;
    case INITIAL_UNIFORM: return (float)(2 * random_uniform(key, index) - 1);
    default: return random_normal(key, index);
    }
}

void parameters_initialize(const ParameterList *list, uint64_t seed, const int64_t *token_counts,
                           float *weights) {
    memset(weights, 0, (size_t)list->floats * sizeof *weights);
    for (int64_t index = 0; index < list->count; index++) {
        const Parameter *item = &list->items[index];
        const Initial initial = item->spec.initial;
        const uint64_t key = random_bits(random_bits(seed, RANDOM_WEIGHTS), (uint64_t)index);
        const float scale = scale_of(list, item);
        const int64_t count = parameter_values(item);
        float *values = weights + item->offset;
#pragma omp parallel for if (count > 1 << 20)
        for (int64_t i = 0; i < count; i++) {
            values[i] += scale * draw(initial, key, (uint64_t)i);
        }
        if (initial == INITIAL_ORTHOGONAL) {
            orthogonalize(values, item->cols, scale);
        } else if (initial == INITIAL_LOG_FREQUENCIES) {
            set_log_frequencies(token_counts, count, values);
        }
    }
}
