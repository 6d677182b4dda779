#include "base/random.h"
#include "base/size.h"
#include "support/harness.h"

#include <math.h>

static const uint64_t COUNTS[] = {1, 2, 3, 16, 17, 255, 1000, 4096};

START_TEST(a_permutation_visits_every_index_once) {
    bool seen[4096] = {false};
    for (uint64_t index = 0; index < COUNTS[_i]; index++) {
        const uint64_t place = random_permute(7, index, COUNTS[_i]);
        ck_assert(place < COUNTS[_i] && !seen[place]);
        seen[place] = true;
    }
}
END_TEST

START_TEST(keys_give_unrelated_permutations) {
    int agreements = 0; // about 1 is expected, and 10 has a chance of 1e-7
    for (uint64_t index = 0; index < 1000; index++) {
        agreements += random_permute(1, index, 1000) == random_permute(2, index, 1000);
    }
    ck_assert_int_lt(agreements, 10);
}
END_TEST

START_TEST(normal_draws_have_the_normal_moments) {
    const int draws = 200000;
    double sums[3] = {0};
    for (int i = 0; i < draws; i++) {
        const double x = random_normal(3, i);
        sums[0] += x;
        sums[1] += x * x;
        sums[2] += x * x * x * x;
    }
    // Five standard errors; x, x^2 and x^4 have variances 1, 2 and 96.
    ck_assert_double_eq_tol(sums[0] / draws, 0, 5 * sqrt(1.0 / draws));
    ck_assert_double_eq_tol(sums[1] / draws, 1, 5 * sqrt(2.0 / draws));
    ck_assert_double_eq_tol(sums[2] / draws, 3, 5 * sqrt(96.0 / draws));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_permutation_visits_every_index_once, 0, COUNT_OF(COUNTS));
    tcase_add_test(tests, keys_give_unrelated_permutations);
    tcase_add_test(tests, normal_draws_have_the_normal_moments);
}
