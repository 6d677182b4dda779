#include "infer/sample.h"
#include "support/harness.h"

#include <math.h>

enum { VOCAB = 4, DRAWS = 1000 };

// Evenly spaced draws give each token its probability to within one draw.
static void check_shares(Sampling sampling, const double expected[VOCAB]) {
    const float logits[VOCAB] = {logf(0.2F), logf(0.4F), logf(0.1F), logf(0.3F)};
    Candidate scratch[VOCAB];
    int counts[VOCAB] = {0};
    for (int i = 0; i < DRAWS; i++) {
        int32_t id;
        ASSERT_OK(sample_token(&sampling, logits, VOCAB, (i + 0.5) / DRAWS, scratch, &id));
        counts[id]++;
    }
    for (int id = 0; id < VOCAB; id++) {
        ck_assert_double_eq_tol(counts[id], expected[id] * DRAWS, expected[id] > 0 ? 1.01 : 0.01);
    }
}

START_TEST(the_temperature_shapes_the_distribution) {
    check_shares((Sampling){1, 0, 1}, (double[]){0.2, 0.4, 0.1, 0.3});
    check_shares((Sampling){0.5, 0, 1}, (double[]){4 / 30., 16 / 30., 1 / 30., 9 / 30.});
    check_shares((Sampling){1e-300, 0, 1}, (double[]){0, 1, 0, 0});
    check_shares((Sampling){0, 0, 1}, (double[]){0, 1, 0, 0});
}
END_TEST

START_TEST(top_k_and_top_p_cut_off_the_tail) {
    check_shares((Sampling){1, 2, 1}, (double[]){0, 4 / 7., 0, 3 / 7.});
    check_shares((Sampling){1, 99, 1}, (double[]){0.2, 0.4, 0.1, 0.3});
    check_shares((Sampling){1, 0, 0.75}, (double[]){2 / 9., 4 / 9., 0, 3 / 9.});
    check_shares((Sampling){1, 0, 0}, (double[]){0, 1, 0, 0});
    check_shares((Sampling){1, 2, 0.5}, (double[]){0, 1, 0, 0});
}
END_TEST

START_TEST(a_nan_is_noticed) {
    Candidate scratch[2];
    int32_t id;
    ASSERT_ERROR(sample_token(&(Sampling){0}, (float[]){1, NAN}, 2, 0, scratch, &id), STATUS_FAILED,
                 "not finite");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, the_temperature_shapes_the_distribution);
    tcase_add_test(tests, top_k_and_top_p_cut_off_the_tail);
    tcase_add_test(tests, a_nan_is_noticed);
}
