// The ground floor of num/, whose headers compile as C, C++ and CUDA. Their functions are free of
// branches on values, so that loops over them vectorise.
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define NUM_INLINE static __host__ __device__ __forceinline__
#else
#define NUM_INLINE static inline __attribute__((always_inline))
#endif

// Goes before a loop, so that a GPU can keep the arrays which it indexes in registers.
#ifdef __CUDA_ARCH__
#define NUM_UNROLLED _Pragma("unroll")
#else
#define NUM_UNROLLED
#endif

#define FLOAT_SIGN_BIT 0x80000000U
#define FLOAT_INFINITY_BITS 0x7f800000U // also the mask of the exponent
#define FLOAT_NAN_BITS 0x7fc00000U

NUM_INLINE uint32_t float_to_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

NUM_INLINE float float_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// The bits of |x|. They order as the magnitudes do, with NaN above infinity, so a maximum taken
// over them keeps the NaN that fmaxf would drop.
NUM_INLINE uint32_t magnitude_bits(float x) {
    return float_to_bits(x) & ~FLOAT_SIGN_BIT;
}

// The larger of `peak`, which is not negative, and |x|; NaN if either is.
NUM_INLINE float peak_with(float peak, float x) {
    const uint32_t old_bits = float_to_bits(peak);
    const uint32_t new_bits = magnitude_bits(x);
    return float_from_bits(old_bits > new_bits ? old_bits : new_bits);
}

NUM_INLINE bool is_finite(float x) {
    return magnitude_bits(x) < FLOAT_INFINITY_BITS;
}
