// The elman model's own formulas and initial values.
#include "base/size.h"
#include "support/example_model.h"
#include "support/harness.h"

#include <stdlib.h>

START_TEST(tanh_is_accurate_down_to_the_smallest_arguments) {
    for (uint32_t bits = float_to_bits(1e-30F); bits < float_to_bits(1e30F); bits += 9973) {
        const float x = float_from_bits(bits);
        if (fabs(fast_tanh(x) / tanh((double)x) - 1) > 5e-7 ||
            fabs(fast_tanh(-x) / tanh((double)x) + 1) > 5e-7) {
            ck_abort_msg("tanh(%g) is not %g", x, fast_tanh(x));
        }
    }
    ck_assert(fast_tanh(0) == 0 && fast_tanh(INFINITY) == 1 && isnan(fast_tanh(NAN)));
}
END_TEST

START_TEST(each_squash_is_as_far_from_tanh_as_documented) {
    static const double DISTANCES[SQUASH_COUNT] = {0, 0.024, 0.306, 0.238};
    double farthest = 0;
    for (int step = -8000; step <= 8000; step++) {
        farthest = fmax(farthest, fabs(squashed(_i, (float)step / 1000) - tanh(step / 1000.0)));
    }
    ck_assert_double_eq_tol(farthest, DISTANCES[_i], 5e-4);
}
END_TEST

// Every bf16 value of a range of exponents, with what lies just around it and around each tie.
START_TEST(narrowing_rounds_as_the_format_does) {
    static const uint32_t TAILS[] = {0, 1, 0x7fff, 0x8000, 0x8001, 0xffff};
    for (uint32_t high = float_to_bits(0x1p-126F) >> 16; high < float_to_bits(0x1p111F) >> 16;
         high++) {
        for (int64_t i = 0; i < COUNT_OF(TAILS); i++) {
            const float x = float_from_bits(high << 16 | TAILS[i]);
            const float nearest = format_round(FORMAT_BF16, x);
            if (narrowed(true, x) != nearest || narrowed(true, -x) != -nearest) {
                ck_abort_msg("%a is narrowed to %a", x, narrowed(true, x));
            }
        }
    }
    ck_assert(narrowed(true, 0) == 0 && isnan(narrowed(true, NAN)));
    ck_assert(!isfinite(narrowed(true, INFINITY)));
}
END_TEST

static Example new_model(void) {
    Example example = example_of_shape(example_elman(SQUASH_PADE), 1, 1);
    parameters_initialize(&example.parameters, 1, NULL, example.weights);
    return example;
}

static const float *values_of(const Example *example, Role role) {
    return example->weights + parameters_find(&example->parameters, 1, role)->offset;
}

// Gram-Schmidt in fp32 loses 2^-24 times the condition number, which is a few times the width.
START_TEST(a_new_recurrent_matrix_is_orthogonal) {
    Example example = new_model();
    const int64_t inner = example.shape.inner;
    const float *w = values_of(&example, ROLE_RECURRENT_STATE);
    double worst = 0;
    for (int64_t pair = 0; pair < inner * inner; pair++) {
        double product = 0;
        for (int64_t i = 0; i < inner; i++) {
            product += (double)w[pair / inner * inner + i] * w[pair % inner * inner + i];
        }
        worst = fmax(worst, fabs(product - (pair / inner == pair % inner ? 0.81 : 0)));
    }
    ck_assert_double_lt(worst, 1e-4);
    example_destroy(&example);
}
END_TEST

// Of 15,360 draws, the mean square is good to 0.7%, and the largest comes within 0.1% of the limit.
START_TEST(a_new_projection_is_uniform) {
    Example example = new_model();
    const int64_t inner = example.shape.inner;
    const float *w = values_of(&example, ROLE_RECURRENT_OUT);
    double squares = 0;
    float peak = 0;
    for (int64_t i = 0; i < example.shape.width * inner; i++) {
        squares += w[i] * w[i];
        peak = peak_with(peak, w[i]);
    }
    ck_assert_double_eq_tol(squares / (double)example.shape.width, 1.0 / 3, 0.01);
    ck_assert_double_eq_tol(peak * sqrt((double)inner), 1, 1e-3);
    ck_assert(values_of(&example, ROLE_MIXER_GAIN)[5] == 1 &&
              values_of(&example, ROLE_RECURRENT_BIAS)[5] == 0);
    example_destroy(&example);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, tanh_is_accurate_down_to_the_smallest_arguments);
    tcase_add_loop_test(tests, each_squash_is_as_far_from_tanh_as_documented, 0, SQUASH_COUNT);
    tcase_add_test(tests, narrowing_rounds_as_the_format_does);
    tcase_add_test(tests, a_new_recurrent_matrix_is_orthogonal);
    tcase_add_test(tests, a_new_projection_is_uniform);
}
