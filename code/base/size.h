// Arithmetic on counts and byte sizes.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) ((int64_t)(sizeof(array) / sizeof((array)[0])))

static inline int64_t min_i64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t max_i64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t ceil_div(int64_t count, int64_t divisor) {
    return (count + divisor - 1) / divisor;
}

static inline int64_t round_up(int64_t count, int64_t multiple) {
    return ceil_div(count, multiple) * multiple;
}

// Byte sizes stick at SIZE_MAX instead of wrapping, so that an absurd one fails to allocate.
static inline size_t size_add(size_t a, size_t b) {
    size_t sum;
    return __builtin_add_overflow(a, b, &sum) ? SIZE_MAX : sum;
}

static inline size_t size_mul(size_t a, size_t b) {
    size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

static inline size_t size_max(size_t a, size_t b) {
    return a > b ? a : b;
}

static inline size_t size_min(size_t a, size_t b) {
    return a < b ? a : b;
}
