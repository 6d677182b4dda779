#include "selftest/approx.h"

#include <float.h>

double rounding_error(Format format) {
    return ldexp(1, -format_traits(format).mantissa_bits - 1);
}

double underflow_error(Format format) {
    return ldexp(rounding_error(format), 1 - format_traits(format).exponent_bias);
}

// The worst case grows with the count. Past 64 terms it gives way to eight times the square root,
// which independent roundings exceed with a chance under 1e-13 (Hoeffding's inequality).
double summation_error(int64_t terms) {
    return fmin((double)terms, 8 * sqrt((double)terms)) * FP32_ERROR;
}

// A device may flush a denormal result, but not make something of zero.
static Approx in_fp32(Approx a, double operations) {
    a = loosened(a, operations * FP32_ERROR);
    a.error += reach(a) != 0 ? FLT_MIN : 0;
    return a;
}

static Approx in_bf16_if(bool narrow, Approx a) {
    return narrow ? loosened(a, 0x1p-8) : a;
}

Approx approx_add(bool narrow, Approx a, Approx b) {
    const Approx sum = {a.value + b.value,
                        in_bf16_if(narrow, a).error + in_bf16_if(narrow, b).error};
    return in_bf16_if(narrow, in_fp32(sum, 1));
}

Approx approx_mul(bool narrow, Approx a, Approx b) {
    a = in_bf16_if(narrow, a);
    b = in_bf16_if(narrow, b);
    const Approx product = {a.value * b.value, a.error * reach(b) + fabs(a.value) * b.error};
    return in_bf16_if(narrow, in_fp32(product, 1));
}

// A GPU's division, square root and exponential are good to two last places.

Approx approx_reciprocal(Approx a) {
    const double least = fmax(fabs(a.value) - a.error, 0);
    return in_fp32((Approx){1 / a.value, a.error / (least * fabs(a.value))}, 2);
}

Approx approx_sqrt(Approx a) {
    const double root = sqrt(a.value);
    return in_fp32(
        (Approx){root, fmax(sqrt(reach(a)) - root, root - sqrt(fmax(a.value - a.error, 0)))}, 2);
}

// The argument is rounded once more on its way to base 2, and results under e^-60 may be dropped.
Approx approx_exp(Approx a) {
    const double power = exp(a.value);
    const double dropped = a.value < -59 ? power : 0;
    return in_fp32((Approx){power, power * expm1(loosened(a, FP32_ERROR).error) + dropped}, 2);
}

static Approx logistic(Approx x) {
    return approx_reciprocal(approx_add(false, exactly(1), approx_exp(negated(x))));
}

Approx approx_silu(bool narrow, Approx x) {
    return approx_mul(narrow, x, logistic(x));
}

Approx approx_silu_slope(Approx x) {
    const Approx s = logistic(x);
    const Approx bend = approx_mul(false, x, approx_add(false, exactly(1), negated(s)));
    return approx_mul(false, s, approx_add(false, exactly(1), bend));
}

// GELU is x * (1 + tanh(u)) / 2, or x * logistic(2u), with u = sqrt(2 / pi) * (x + 0.044715 * x^3).
// Beyond 8 the logistic is within 1e-21 of 0 or 1, so any x there is as good as another.
static Approx within_8(Approx x) {
    return fabs(x.value) > 8
               ? (Approx){copysign(8, x.value), fmax(8 - (fabs(x.value) - x.error), 0)}
               : x;
}

// 2u; or with a `cubes` of 3, x times its slope.
static Approx gelu_cubic(Approx x, double cubes) {
    const double linear = 2 * sqrt(2 / acos(-1));
    const Approx cubic = in_fp32(exactly(cubes * 0.044715 * linear), 1);
    const Approx bend = approx_mul(false, cubic, approx_mul(false, x, x));
    return approx_mul(false, x, approx_add(false, in_fp32(exactly(linear), 1), bend));
}

// It may be dropped below -8.
static Approx gelu_logistic(Approx x) {
    const Approx s = logistic(gelu_cubic(within_8(x), 1));
    return loosened(s, x.value - x.error < -8 ? 1 : 0);
}

Approx approx_gelu(bool narrow, Approx x) {
    return approx_mul(narrow, x.value < 0 ? within_8(x) : x, gelu_logistic(x));
}

Approx approx_gelu_slope(Approx x) {
    const Approx s = gelu_logistic(x);
    const Approx bend =
        approx_mul(false, gelu_cubic(within_8(x), 3), approx_add(false, exactly(1), negated(s)));
    return approx_mul(false, s, approx_add(false, exactly(1), bend));
}

Approx approx_dot(bool narrow, const Approx *a, const Approx *b, int64_t count) {
    Approx sum = {0, 0};
    const double lost = summation_error(count);
    for (int64_t i = 0; i < count; i++) {
        const Approx term = loosened(approx_mul(narrow, a[i], b[i]), lost);
        sum.value += term.value;
        sum.error += term.error;
    }
    return sum;
}

Approx approx_log_sum_exp(const Approx *terms, int64_t count) {
    double largest = -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        largest = fmax(largest, terms[i].value);
    }
    Approx sum = {0, 0};
    for (int64_t i = 0; i < count; i++) {
        const Approx power = approx_exp(approx_add(false, terms[i], exactly(-largest)));
        sum.value += power.value;
        sum.error += power.error;
    }
    sum = loosened(sum, summation_error(count));
    // A GPU's logarithm has an absolute error of up to four last places of 1.
    const Approx logarithm = {log(sum.value), -log1p(-sum.error / sum.value) + 4 * FP32_ERROR};
    return approx_add(false, in_fp32(exactly(largest), 2), in_fp32(logarithm, 2));
}

Approx approx_peak(const Approx *values, int64_t count) {
    double least = 0;
    double most = 0;
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(reach(values[i]))) {
            return isfinite(values[i].value) ? values[i] : exactly(NAN);
        }
        const double low = fabs(values[i].value) - values[i].error;
        least = low > least ? low : least;
        most = reach(values[i]) > most ? reach(values[i]) : most;
    }
    return (Approx){(least + most) / 2, (most - least) / 2};
}

static double round_bound(Format format, double bound, int32_t noise) {
    return noise == NO_DITHER ? format_round(format, (float)bound)
                              : format_round_dithered(format, (float)bound, (uint32_t)noise);
}

Approx approx_round(Format format, Approx a, int32_t noise) {
    if (format == FORMAT_FP32 || !isfinite(reach(a))) {
        return a;
    }
    const double low = round_bound(format, a.value - a.error, noise);
    const double high = round_bound(format, a.value + a.error, noise);
    return (Approx){(low + high) / 2, (high - low) / 2};
}
