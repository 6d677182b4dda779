// The number formats, and rounding to them.
//
// Rounding and encoding are separate steps: format_round gives the nearest value of the format,
// still as a float, and format_encode gives that value's bits. Give `format` as a constant in inner
// loops, and each function folds to a few instructions.
//
// Finite values saturate. The 16-bit formats keep infinities and NaN. The fp8 formats keep NaN and
// saturate infinities, as NVIDIA's conversions do. int8 has neither: there a non-finite value
// survives in its row's scale (num/scale.h).
#pragma once

#include "num/bits.h"

typedef enum {
    FORMAT_FP32,
    FORMAT_BF16,
    FORMAT_FP16,
    FORMAT_E4M3,
    FORMAT_E5M2,
    FORMAT_INT8,  // symmetric: -127 to 127
    FORMAT_INT32, // only ever the unscaled product of two int8 matrices
} Format;

typedef struct {
    int bytes;
    int mantissa_bits; // stored bits; with exponent_bias, 0 for integers
    int exponent_bias;
    float largest; // finite value
} FormatTraits;

NUM_INLINE FormatTraits format_traits(Format format) {
    const FormatTraits fp32 = {4, 23, 127, 0x1.fffffep127F};
    const FormatTraits bf16 = {2, 7, 127, 0x1.fep127F};
    const FormatTraits fp16 = {2, 10, 15, 65504};
    const FormatTraits e4m3 = {1, 3, 7, 448};
    const FormatTraits e5m2 = {1, 2, 15, 57344};
    const FormatTraits int8 = {1, 0, 0, 127};
    const FormatTraits int32 = {4, 0, 0, 0x1p31F};
    switch (format) {
    case FORMAT_BF16: return bf16;
    case FORMAT_FP16: return fp16;
    case FORMAT_E4M3: return e4m3;
    case FORMAT_E5M2: return e5m2;
    case FORMAT_INT8: return int8;
    case FORMAT_INT32: return int32;
    default: return fp32;
    }
}

NUM_INLINE int format_bytes(Format format) {
    return format_traits(format).bytes;
}

// The 8-bit formats are too narrow to use without a scale.
NUM_INLINE bool format_is_scaled(Format format) {
    return format_bytes(format) == 1;
}

// fp16, e4m3 and e5m2 are "minifloats": one code path serves them, through their traits.

NUM_INLINE uint32_t minifloat_smallest_normal_bits(FormatTraits traits) {
    return (uint32_t)(128 - traits.exponent_bias) << 23;
}

// The distance between neighbouring values at a magnitude.
NUM_INLINE float minifloat_spacing(FormatTraits traits, uint32_t magnitude) {
    const uint32_t smallest = minifloat_smallest_normal_bits(traits);
    const uint32_t binade = (magnitude > smallest ? magnitude : smallest) & FLOAT_INFINITY_BITS;
    return float_from_bits(binade - ((uint32_t)traits.mantissa_bits << 23));
}

// min(|x|, largest) as bits; NaN gives the largest.
NUM_INLINE uint32_t saturated_bits(Format format, float x) {
    const uint32_t largest = float_to_bits(format_traits(format).largest);
    return magnitude_bits(x) < largest ? magnitude_bits(x) : largest;
}

// Gives a rounded magnitude the sign of x, or gives back x if it is a special value to be kept.
NUM_INLINE float rounded_or_special(Format format, float x, uint32_t rounded_magnitude) {
    const uint32_t first_kept = FLOAT_INFINITY_BITS + (format_is_scaled(format) ? 1 : 0);
    const uint32_t sign = float_to_bits(x) & FLOAT_SIGN_BIT;
    return magnitude_bits(x) >= first_kept ? x : float_from_bits(sign | rounded_magnitude);
}

NUM_INLINE float int8_saturate(float x) {
    x = x < 127 ? x : 127;
    return x > -127 ? x : -127;
}

// The nearest value of the format, ties to even.
NUM_INLINE float format_round(Format format, float x) {
    if (format_bytes(format) == 4) {
        return x;
    }
    // Adding 2^23 spacings pushes the unwanted bits out of a float, which rounds them.
    if (format == FORMAT_INT8) {
        return (int8_saturate(x) + 0x1.8p23F) - 0x1.8p23F;
    }
    const uint32_t magnitude = saturated_bits(format, x);
    if (format == FORMAT_BF16) {
        const uint32_t half = 0x7fffU + (magnitude >> 16 & 1);
        return rounded_or_special(format, x, (magnitude + half) & 0xffff0000U);
    }
    const float shift = minifloat_spacing(format_traits(format), magnitude) * 0x1p23F;
    const float rounded = (float_from_bits(magnitude) + shift) - shift;
    return rounded_or_special(format, x, float_to_bits(rounded));
}

// One of the two neighbours of x, the nearer the likelier, so that the mean is x. `noise` is
// uniform on 0..65535.
NUM_INLINE float format_round_dithered(Format format, float x, uint32_t noise) {
    if (format_bytes(format) == 4) {
        return x;
    }
    const float u = (float)(int32_t)(2 * noise + 1) * 0x1p-17F;
    if (format == FORMAT_INT8) {
        const float sum = int8_saturate(x) + u; // at most 127 + u, which is exact
#if defined(__x86_64__) && !defined(__SSE4_1__) // where floorf is no instruction
        const float truncated = (float)(int32_t)sum;
        return truncated > sum ? truncated - 1 : truncated;
#else
        return floorf(sum);
#endif
    }
    const uint32_t magnitude = saturated_bits(format, x);
    if (format == FORMAT_BF16) {
        return rounded_or_special(format, x, (magnitude + noise) & 0xffff0000U);
    }
    const float spacing = minifloat_spacing(format_traits(format), magnitude);
    const float inverse_spacing = float_from_bits((254U << 23) - float_to_bits(spacing));
    const float steps = float_from_bits(magnitude) * inverse_spacing;
    const float whole = (float)(int32_t)steps;
    const float rounded = (steps - whole >= 1 - u ? whole + 1 : whole) * spacing;
    return rounded_or_special(format, x, float_to_bits(rounded));
}

// The bits of a value that is already rounded to the format, in the low end of the result.
NUM_INLINE uint32_t format_encode(Format format, float x) {
    const uint32_t magnitude = magnitude_bits(x);
    switch (format) {
    case FORMAT_FP32: return float_to_bits(x);
    case FORMAT_INT32: return (uint32_t)(int32_t)x;
    case FORMAT_INT8: return (uint32_t)(int32_t)x & 0xffU;
    case FORMAT_BF16: return float_to_bits(x) >> 16 | (magnitude > FLOAT_INFINITY_BITS ? 0x40U : 0);
    default: break;
    }
    const FormatTraits traits = format_traits(format);
    const uint32_t sign_bit = 1U << (8 * traits.bytes - 1);
    const uint32_t rebias = (uint32_t)(127 - traits.exponent_bias) << 23;
    const uint32_t normal = (magnitude - rebias) >> (23 - traits.mantissa_bits);
    const float shift = minifloat_spacing(traits, 0) * 0x1p23F;
    const uint32_t subnormal = float_to_bits(fabsf(x) + shift) - float_to_bits(shift);
    const uint32_t nan = sign_bit - 1;
    const uint32_t infinity = nan >> traits.mantissa_bits << traits.mantissa_bits;
    uint32_t code = magnitude < minifloat_smallest_normal_bits(traits) ? subnormal : normal;
    code = magnitude == FLOAT_INFINITY_BITS ? infinity : code;
    code = magnitude > FLOAT_INFINITY_BITS ? nan : code;
    return code | (float_to_bits(x) & FLOAT_SIGN_BIT ? sign_bit : 0);
}

// format_round, then format_encode. bf16, which most tensors are kept in, has a shorter way.
NUM_INLINE uint32_t format_from_float(Format format, float x) {
    if (format != FORMAT_BF16) {
        return format_encode(format, format_round(format, x));
    }
    const uint32_t bits = float_to_bits(x);
    const int32_t magnitude = (int32_t)magnitude_bits(x);
    const uint32_t half = 0x7fffU + (bits >> 16 & 1);
    const uint32_t rounded = bits + (magnitude > 0x7f7f0000 ? 0 : half); // truncating saturates
    return (rounded | (magnitude > (int32_t)FLOAT_INFINITY_BITS ? 0x400000U : 0)) >> 16;
}

// The value of the bits that format_encode gives.
NUM_INLINE float format_decode(Format format, uint32_t code) {
    switch (format) {
    case FORMAT_FP32: return float_from_bits(code);
    case FORMAT_INT32: return (float)(int32_t)code;
    case FORMAT_INT8: return (float)(int8_t)code;
    case FORMAT_BF16: return float_from_bits(code << 16);
    default: break;
    }
    const FormatTraits traits = format_traits(format);
    const uint32_t sign_bit = 1U << (8 * traits.bytes - 1);
    const uint32_t unsigned_code = code & (sign_bit - 1);
    const uint32_t rebias = (uint32_t)(127 - traits.exponent_bias) << 23;
    const uint32_t fields = unsigned_code << (23 - traits.mantissa_bits);
    const float subnormal = (float)(int32_t)unsigned_code * minifloat_spacing(traits, 0);
    uint32_t bits =
        unsigned_code >> traits.mantissa_bits == 0 ? float_to_bits(subnormal) : fields + rebias;
    // Past the largest value lie infinity (no mantissa bits set; e4m3 has none) and NaN.
    bits = bits > float_to_bits(traits.largest) ? fields | FLOAT_INFINITY_BITS : bits;
    return float_from_bits(bits | (code & sign_bit ? FLOAT_SIGN_BIT : 0));
}
