// The measurement of a GPU's peak.
#include "base/clock.h"
#include "base/size.h"
#include "cuda/backend.h"
#include "cuda/doubles/doubles.h"
#include "support/harness.h"

static const Recipe RECIPES[] = {
    {.matmul = FORMAT_INT8}, {.matmul = FORMAT_E4M3}, {.matmul = FORMAT_BF16},
    {.matmul = FORMAT_FP16}, {.matmul = FORMAT_FP32}, {.matmul = FORMAT_FP16, .fp16_sums = true},
};

// Each size has one plan. The last is timed at least three times, and no call can have taken longer
// than the whole measurement.
START_TEST(the_peak_is_the_rate_of_products_that_ran) {
    Backend *backend;
    ASSERT_OK(cuda_open(0, &backend));
    const size_t free_bytes = backend->ops->free_bytes(backend);
    double rate;
    const double start = clock_seconds();
    ASSERT_OK(backend->ops->measure_peak(backend, &RECIPES[_i], &rate));
    const double seconds = clock_seconds() - start;

    ck_assert_int_ge(double_counts.plans, 1);
    ck_assert_int_le(double_counts.plans, 5); // an emulator is too slow for larger products
    const double side = (double)(16 << double_counts.plans);
    ck_assert_double_ge(rate, 3 * (4 * side * side * side) / seconds);
    ck_assert_double_lt(rate, 1e12); // which it would seem to pass if nothing waited for it
    ck_assert_int_eq(double_counts.completions, double_counts.submissions);
    ck_assert_uint_eq(backend->ops->free_bytes(backend), free_bytes);
    backend_close(backend);
}
END_TEST

START_TEST(a_card_that_fails_has_no_peak) {
    Backend *backend;
    ASSERT_OK(cuda_open(0, &backend));
    pretend_machine.failing_call = 20;
    double rate;
    ck_assert(backend->ops->measure_peak(backend, &RECIPES[0], &rate) != STATUS_OK);
    backend_close(backend);
    ck_assert_int_eq(double_counts.live_objects, 0);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, the_peak_is_the_rate_of_products_that_ran, 0, COUNT_OF(RECIPES));
    tcase_add_test(tests, a_card_that_fails_has_no_peak);
}
