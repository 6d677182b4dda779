// Every code of every format, against the formats' definitions.
#include "base/random.h"
#include "base/size.h"
#include "num/format.h"
#include "support/harness.h"

#include <float.h>

typedef struct {
    Format format;
    int exponent_bits, mantissa_bits;
    uint32_t largest_code;
    bool has_infinity;
} Definition;

static const Definition FLOATS[] = {
    {FORMAT_BF16, 8, 7, 0x7f7f, true},
    {FORMAT_FP16, 5, 10, 0x7bff, true},
    {FORMAT_E4M3, 4, 3, 0x7e, false},
    {FORMAT_E5M2, 5, 2, 0x7b, true},
};

// Check writes to a file for every assertion that passes, which is too slow for every code.
#define EXPECT(condition, code)                                                                    \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            ck_abort_msg("%s fails at 0x%x", #condition, (unsigned)(code));                        \
        }                                                                                          \
    } while (0)

static uint32_t sign_bit(const Definition *d) {
    return 1U << (d->exponent_bits + d->mantissa_bits);
}

static float defined_value(const Definition *d, uint32_t code) {
    const uint32_t magnitude = code & (sign_bit(d) - 1);
    const int exponent = (int)(magnitude >> d->mantissa_bits);
    const int bias = (1 << (d->exponent_bits - 1)) - 1;
    const double fraction = ldexp(magnitude & ((1U << d->mantissa_bits) - 1), -d->mantissa_bits);
    double value = exponent == 0 ? ldexp(fraction, 1 - bias) : ldexp(1 + fraction, exponent - bias);
    if (magnitude > d->largest_code) {
        value = d->has_infinity && fraction == 0 ? INFINITY : NAN;
    }
    return (float)(code & sign_bit(d) ? -value : value);
}

static bool same_bits(float a, float b) {
    return float_to_bits(a) == float_to_bits(b);
}

START_TEST(every_code_decodes_and_encodes) {
    const Definition *d = &FLOATS[_i];
    for (uint32_t code = 0; code < 2 * sign_bit(d); code++) {
        const float value = format_decode(d->format, code);
        if (isnan(defined_value(d, code))) {
            EXPECT(isnan(value) && isnan(defined_value(d, format_encode(d->format, value))), code);
            continue;
        }
        EXPECT(same_bits(value, defined_value(d, code)), code);
        EXPECT(format_encode(d->format, value) == code, code);
        if (isfinite(value)) {
            EXPECT(same_bits(format_round(d->format, value), value), code);
            EXPECT(same_bits(format_round_dithered(d->format, value, 0), value), code);
            EXPECT(same_bits(format_round_dithered(d->format, value, 65535), value), code);
        }
    }
    ck_assert(format_traits(d->format).largest == defined_value(d, d->largest_code));
}
END_TEST

static bool rounds_to(const Definition *d, float x, uint32_t code) {
    return same_bits(format_round(d->format, x), defined_value(d, code)) &&
           same_bits(format_round(d->format, -x), -defined_value(d, code)) &&
           format_from_float(d->format, x) == code &&
           format_from_float(d->format, -x) == (code | sign_bit(d));
}

START_TEST(every_tie_goes_to_the_even_code) {
    const Definition *d = &FLOATS[_i];
    for (uint32_t code = 0; code < d->largest_code; code++) {
        const float low = defined_value(d, code);
        const float high = defined_value(d, code + 1);
        const float tie = (float)(((double)low + high) / 2);
        EXPECT(rounds_to(d, tie, code + code % 2), code);
        EXPECT(rounds_to(d, nextafterf(tie, 0), code), code);
        EXPECT(rounds_to(d, nextafterf(tie, INFINITY), code + 1), code);
        EXPECT(format_round_dithered(d->format, tie, 32767) == low, code);
        EXPECT(format_round_dithered(d->format, tie, 32768) == high, code);
    }
}
END_TEST

START_TEST(finite_values_saturate_and_nan_survives) {
    const Definition *d = &FLOATS[_i];
    const float largest = defined_value(d, d->largest_code);
    const float beyond[] = {nextafterf(largest, INFINITY), fminf(largest * 1.2F, FLT_MAX), FLT_MAX};
    for (int i = 0; i < COUNT_OF(beyond); i++) {
        ck_assert(rounds_to(d, beyond[i], d->largest_code));
        ck_assert(format_round_dithered(d->format, -beyond[i], 65535) == -largest);
    }
    ck_assert(rounds_to(d, FLT_TRUE_MIN, 0));
    ck_assert(rounds_to(d, INFINITY, d->largest_code + (format_is_scaled(d->format) ? 0 : 1)));

    // Some NaNs have bits only where a narrower format has none.
    const uint32_t nans[] = {0x7fc00000, 0x7f800001, 0xff800100, 0x7fffffff, 0xffffffff};
    for (int i = 0; i < COUNT_OF(nans); i++) {
        const float nan = float_from_bits(nans[i]);
        ck_assert(isnan(defined_value(d, format_encode(d->format, format_round(d->format, nan)))));
        ck_assert(isnan(defined_value(d, format_from_float(d->format, nan))));
        ck_assert(isnan(format_round_dithered(d->format, nan, 65535)));
    }
}
END_TEST

START_TEST(int8_is_symmetric_and_rounds_to_even) {
    for (int value = -127; value <= 127; value++) {
        const float x = (float)value;
        EXPECT(format_encode(FORMAT_INT8, x) == (uint8_t)value, value);
        EXPECT(format_decode(FORMAT_INT8, (uint8_t)value) == x, value);
        EXPECT(format_round_dithered(FORMAT_INT8, x, 0) == x, value);
        EXPECT(format_round_dithered(FORMAT_INT8, x, 65535) == x, value);
        EXPECT(format_round(FORMAT_INT8, nextafterf(x + 0.5F, -INFINITY)) == x, value);
        EXPECT(format_round(FORMAT_INT8, x + 0.5F) == fminf(value % 2 == 0 ? x : x + 1, 127),
               value);
    }
    const float beyond[] = {127.5F, 128, 1e30F, INFINITY};
    for (int i = 0; i < COUNT_OF(beyond); i++) {
        ck_assert(format_round(FORMAT_INT8, beyond[i]) == 127);
        ck_assert(format_round(FORMAT_INT8, -beyond[i]) == -127);
        ck_assert(format_round_dithered(FORMAT_INT8, beyond[i], 65535) == 127);
        ck_assert(format_round_dithered(FORMAT_INT8, -beyond[i], 0) == -127);
    }
    ck_assert(fabsf(format_round(FORMAT_INT8, NAN)) <= 127); // so converting it is defined
}
END_TEST

START_TEST(the_short_way_gives_the_same_code) {
    for (uint64_t i = 0; i < 1000000; i++) {
        const float x = float_from_bits((uint32_t)random_bits(1, i));
        EXPECT(format_from_float(_i, x) == format_encode(_i, format_round(_i, x)),
               float_to_bits(x));
    }
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, every_code_decodes_and_encodes, 0, COUNT_OF(FLOATS));
    tcase_add_loop_test(tests, every_tie_goes_to_the_even_code, 0, COUNT_OF(FLOATS));
    tcase_add_loop_test(tests, finite_values_saturate_and_nan_survives, 0, COUNT_OF(FLOATS));
    tcase_add_test(tests, int8_is_symmetric_and_rounds_to_even);
    tcase_add_loop_test(tests, the_short_way_gives_the_same_code, FORMAT_FP32, FORMAT_INT8 + 1);
}
