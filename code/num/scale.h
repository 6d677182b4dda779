// The scales that map a row or a column of values onto an 8-bit format.
#pragma once

#include "num/format.h"

#define NEGLIGIBLE_PEAK 0x1p-100F // anything smaller counts as zero, so that no scale overflows

typedef struct {
    float to_code;  // code = format_round(format, value * to_code)
    float to_value; // value = code * to_value; not finite if the peak was not
} Scale;

// `peak` is the largest magnitude, taken with peak_with. Wider formats get the scale 1.
NUM_INLINE Scale scale_for_peak(Format format, float peak) {
    const float largest = format_traits(format).largest;
    const bool negligible = peak < NEGLIGIBLE_PEAK;
    const Scale one = {1, 1};
    const Scale fitted = {negligible ? 0 : largest / peak, negligible ? 0 : peak / largest};
    return format_is_scaled(format) ? fitted : one;
}

// A weight gradient sums dY[t] * X[t] over tokens t, so a scale per token cannot be factored out.
// Balancing multiplies the two rows by reciprocal factors that give both the same peak. The product
// is unchanged, and tokens differ in size by only the square root of what they did.
typedef struct {
    float gradient; // multiplies the token's row of dY
    float input;    // multiplies its row of X
} Balance;

NUM_INLINE Balance balance_for_peaks(float gradient_peak, float input_peak) {
    const float gradient_root = sqrtf(gradient_peak);
    const float input_root = sqrtf(input_peak);
    Balance balance = {input_root / gradient_root, gradient_root / input_root};
    if (!is_finite(gradient_peak) || !is_finite(input_peak)) {
        balance.gradient = balance.input = float_from_bits(FLOAT_NAN_BITS);
    } else if (gradient_peak < NEGLIGIBLE_PEAK || input_peak < NEGLIGIBLE_PEAK) {
        balance.gradient = balance.input = 0;
    }
    return balance;
}
