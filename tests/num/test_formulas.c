// Scales, balancing and the exponential. The conformance suite covers the other formulas.
#include "base/size.h"
#include "num/elementwise.h"
#include "num/scale.h"
#include "support/harness.h"

#include <float.h>

static const float PEAKS[] = {0x1p-100F, 1e-20F, 0.3F, 1, 127, 1e20F, 1e38F};
static const float NEGLIGIBLE[] = {0, FLT_TRUE_MIN, FLT_MIN, 0x1.fp-101F};

START_TEST(a_peak_takes_the_largest_code) {
    for (int i = 0; i < COUNT_OF(PEAKS); i++) {
        const Scale scale = scale_for_peak(_i, PEAKS[i]);
        const float code = format_round(_i, PEAKS[i] * scale.to_code);
        ck_assert(code == format_traits(_i).largest);
        ck_assert_double_eq_tol(code * scale.to_value / PEAKS[i], 1, 2 * FLT_EPSILON);
    }
}
END_TEST

START_TEST(a_negligible_row_is_zero_and_a_broken_one_shows) {
    for (int i = 0; i < COUNT_OF(NEGLIGIBLE); i++) {
        const Scale scale = scale_for_peak(_i, NEGLIGIBLE[i]);
        ck_assert(scale.to_code == 0 && scale.to_value == 0);
    }
    ck_assert(!isfinite(scale_for_peak(_i, NAN).to_value));
    ck_assert(!isfinite(scale_for_peak(_i, INFINITY).to_value));
}
END_TEST

START_TEST(a_peak_keeps_nan) {
    ck_assert(peak_with(2, -3) == 3 && peak_with(2, -1) == 2);
    ck_assert(isnan(peak_with(INFINITY, -NAN)));
    ck_assert(isnan(peak_with(peak_with(0, NAN), INFINITY)));
}
END_TEST

START_TEST(balancing_evens_the_peaks_and_keeps_the_product) {
    for (int i = 0; i < COUNT_OF(PEAKS); i++) {
        const Balance balance = balance_for_peaks(PEAKS[_i], PEAKS[i]);
        ck_assert_double_eq_tol((double)balance.gradient * balance.input, 1, 4 * FLT_EPSILON);
        ck_assert_double_eq_tol((PEAKS[_i] * balance.gradient) / (PEAKS[i] * balance.input), 1,
                                4 * FLT_EPSILON);
    }
    const Balance zero = balance_for_peaks(PEAKS[_i], FLT_MIN);
    ck_assert(zero.gradient == 0 && zero.input == 0);
    ck_assert(isnan(balance_for_peaks(INFINITY, 0).gradient) &&
              isnan(balance_for_peaks(0, NAN).input));
}
END_TEST

START_TEST(fast_exp_keeps_its_promise) {
    double worst = 0;
    for (int i = 0; i <= 1480000; i++) {
        const float x = (float)(i * 1e-4 - 60);
        worst = fmax(worst, fabs(fast_exp(x) / exp((double)x) - 1));
    }
    ck_assert_double_le(worst, 2e-7);
    ck_assert(fast_exp(0) == 1 && fast_exp(-60.1F) == 0 && fast_exp(-INFINITY) == 0);
    ck_assert(isfinite(fast_exp(1000)) && fast_exp(1000) == fast_exp(88));
    ck_assert(isnan(fast_exp(NAN)));
    ck_assert(sigmoid(1000) == 1 && sigmoid(-1000) < 1e-37F);
}
END_TEST

START_TEST(narrow_arithmetic_rounds_operands_and_result) {
    ck_assert(element_add(true, 256, 1) == 256 && element_add(false, 256, 1) == 257);
    ck_assert(element_add(true, 257, -256) == 0);
    ck_assert(element_mul(true, 17, 17) == 288);
    ck_assert(element_mul(true, 0x1p100F, 2) == 0x1p101F); // bf16 never passes through fp16
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_peak_takes_the_largest_code, FORMAT_E4M3, FORMAT_INT8 + 1);
    tcase_add_loop_test(tests, a_negligible_row_is_zero_and_a_broken_one_shows, FORMAT_E4M3,
                        FORMAT_INT8 + 1);
    tcase_add_test(tests, a_peak_keeps_nan);
    tcase_add_loop_test(tests, balancing_evens_the_peaks_and_keeps_the_product, 0, COUNT_OF(PEAKS));
    tcase_add_test(tests, fast_exp_keeps_its_promise);
    tcase_add_test(tests, narrow_arithmetic_rounds_operands_and_result);
}
