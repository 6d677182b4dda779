// Arithmetic that carries its own tolerance. The suite's plain loops compute in these numbers, so
// every expected element comes with a bound derived from the formats and the lengths of its sums.
#pragma once

#include "num/format.h"

// What one fp32 operation may lose, relatively: a whole last place, since tensor cores truncate.
#define FP32_ERROR 0x1p-23

// A right back end holds a number within `error` of `value`. If the value is not finite, neither
// is that number. If only the error is not finite, the contract leaves the number open.
typedef struct {
    double value, error;
} Approx;

static inline Approx exactly(double value) {
    return (Approx){value, 0};
}

static inline Approx negated(Approx a) {
    return (Approx){-a.value, a.error};
}

// The largest magnitude that the number may have.
static inline double reach(Approx a) {
    return fabs(a.value) + a.error;
}

static inline Approx loosened(Approx a, double relative_error) {
    return (Approx){a.value, a.error + relative_error * reach(a)};
}

// The most that rounding to nearest loses, relatively, among a floating format's normal values.
double rounding_error(Format format);

// The most that it loses, absolutely, among the subnormal ones.
double underflow_error(Format format);

// What an fp32 sum may lose in any order, relative to the sum of its terms' magnitudes.
double summation_error(int64_t terms);

// In fp32, or with operands and result in bf16 if `narrow`.
Approx approx_add(bool narrow, Approx a, Approx b);
Approx approx_mul(bool narrow, Approx a, Approx b);

Approx approx_reciprocal(Approx a);
Approx approx_sqrt(Approx a);
Approx approx_exp(Approx a);
Approx approx_silu(bool narrow, Approx x);
Approx approx_silu_slope(Approx x);
Approx approx_gelu(bool narrow, Approx x);
Approx approx_gelu_slope(Approx x);

// The sums are fp32 even if the products are narrow.
Approx approx_dot(bool narrow, const Approx *a, const Approx *b, int64_t count);
Approx approx_log_sum_exp(const Approx *terms, int64_t count);

// The largest magnitude; NaN if there is one.
Approx approx_peak(const Approx *values, int64_t count);

enum { NO_DITHER = -1 }; // in place of noise: round to nearest

// Rounding keeps order, so the result is exact unless `a` may lie on either side of a boundary.
Approx approx_round(Format format, Approx a, int32_t noise);
