// The fp32 reference, against calculus and against itself.
#include "base/size.h"
#include "support/example_model.h"
#include "support/harness.h"

#include <math.h>
#include <omp.h>
#include <stdlib.h>

static double loss_after_step(const Example *example, const Parameter *item, const float *direction,
                              double step) {
    float *weights = new_zeros(example->parameters.floats);
    memcpy(weights, example->weights, example->parameters.floats * sizeof *weights);
    for (int64_t i = 0; i < item->rows * item->cols; i++) {
        weights[item->offset + i] += (float)(step * direction[i]);
    }
    const ReferenceInput input = {&example->shape, &example->parameters, weights, &example->batch,
                                  example->channel_mask};
    ReferenceOutput output = {0};
    ASSERT_OK(reference_run(&input, &output));
    free(weights);
    return output.loss;
}

// Along the gradient's signs, every third one reversed: a slope far above fp32's noise, in a
// direction that is not the gradient's own.
static void assert_slope(const Example *example, const Parameter *item, const float *gradient) {
    const int64_t count = item->rows * item->cols;
    float *direction = new_zeros(count);
    double slope = 0;
    for (int64_t i = 0; i < count; i++) {
        direction[i] = (gradient[i] > 0) == (i % 3 != 0) ? 1 : -1;
        slope += (double)direction[i] * gradient[i];
    }
    // The loss moves by 1e-3, against noise of about 1e-7. What is left is the relus that the step
    // carries across their corners, each of which is a small part of the slope.
    const double step = 5e-4 / slope;
    const double rise = loss_after_step(example, item, direction, step) -
                        loss_after_step(example, item, direction, -step);
    ck_assert_msg(fabs(rise / (2 * step) / slope - 1) < 0.01, "%s: the slope is %g, not %g",
                  item->name, rise / (2 * step), slope);
    free(direction);
}

static const char *const DIMS[] = {"e128h1d4w5", "e256h2d1w64relu2"};

// Destroys the example.
static void assert_slopes(Example example) {
    example_add_options(&example);
    ReferenceOutput output = example_run_reference(&example);
    for (int64_t index = 0; index < example.parameters.count; index++) {
        const Parameter *item = &example.parameters.items[index];
        if (item->trained) {
            assert_slope(&example, item, output.gradients + item->offset);
        }
    }
    example_free_output(&output);
    example_destroy(&example);
}

START_TEST(gradients_match_finite_differences) {
    assert_slopes(_i < COUNT_OF(DIMS)
                      ? example_create(DIMS[_i], 19, 2, 11)
                      : example_of_shape(example_llama(_i - (int)COUNT_OF(DIMS)), 2, 11));
}
END_TEST

START_TEST(elman_gradients_match_finite_differences) {
    assert_slopes(example_of_shape(example_elman(_i), 2, 11));
}
END_TEST

START_TEST(threads_change_no_bit) {
    Example example = example_create("e128h2d4w16", 50, 2, 21);
    omp_set_num_threads(1);
    ReferenceOutput alone = example_run_reference(&example);
    omp_set_num_threads(3);
    ReferenceOutput shared = example_run_reference(&example);
    ck_assert(relative_distance(shared.gradients, alone.gradients, example.parameters.floats) == 0);
    ck_assert(shared.loss == alone.loss);
    example_free_output(&alone);
    example_free_output(&shared);
    example_destroy(&example);
}
END_TEST

START_TEST(a_document_sees_nothing_before_it) {
    enum { VOCAB = 50, LENGTH = 20, START = 8 };
    Example example = _i == 0 ? example_create("e128h1d4w64", VOCAB, 1, LENGTH)
                              : example_of_shape(example_elman(SQUASH_TANH), 1, LENGTH);
    for (int t = START; t < LENGTH; t++) {
        example.batch.starts[t] = START;
    }
    ReferenceOutput before = example_run_reference(&example);
    example.batch.tokens[START - 1] = (example.batch.tokens[START - 1] + 1) % VOCAB;
    ReferenceOutput after = example_run_reference(&example);
    ck_assert(before.losses[START - 1] != after.losses[START - 1]);
    ck_assert(relative_distance(after.losses + START, before.losses + START, LENGTH - START) == 0);
    example_free_output(&before);
    example_free_output(&after);
    example_destroy(&example);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, gradients_match_finite_differences, 0,
                        COUNT_OF(DIMS) + EXAMPLE_LLAMAS);
    tcase_add_loop_test(tests, elman_gradients_match_finite_differences, 0, SQUASH_COUNT);
    tcase_add_test(tests, threads_change_no_bit);
    tcase_add_loop_test(tests, a_document_sees_nothing_before_it, 0, 2);
}
