#include "base/size.h"
#include "gpt/shape/parameters.h"
#include "support/example_model.h"
#include "support/harness.h"

#include <math.h>
#include <stdlib.h>

static const struct {
    const char *typed, *canonical;
} SPELLINGS[] = {
    {"", "e256h1d2w64"},
    {"w1024D42h20E1280", "e1280h20d42w1024"},
    {"relu4d1", "e256h1d1w64relu4"},
    {"e0128relu1", "e128h1d2w64"},
};

START_TEST(dims_may_be_spelt_in_any_order_and_case) {
    ModelShape shape = example_tscale(SPELLINGS[_i].typed);
    const DimsText dims = shape_dims(&shape);
    ck_assert_str_eq(dims.text, SPELLINGS[_i].canonical);
}
END_TEST

static const struct {
    const char *dims, *complaint;
} IMPOSSIBLE[] = {
    {"e300", "e256 or e384"},
    {"e64", "e128 or e256"},
    {"d5", "d4 or d6"},
    {"h0", "h must be from 1"},
    {"e128e256", "e is given twice"},
    {"e128x3", "\"x3\""},
    {"e", "cannot read"},
    {"w-1", "cannot read"},
    {"d99999999999999999999", "d must be"},
};

START_TEST(impossible_dims_are_refused_with_a_way_out) {
    ModelShape shape;
    ASSERT_ERROR(shape_set_dims(&shape, IMPOSSIBLE[_i].dims), STATUS_BAD_INPUT,
                 IMPOSSIBLE[_i].complaint);
}
END_TEST

START_TEST(impossible_llamas_are_refused) {
    ModelShape good = example_llama(0);
    ASSERT_OK(shape_complete(&good));
    ModelShape shape = good;
    shape.width = 100;
    ASSERT_ERROR(shape_complete(&shape), STATUS_BAD_INPUT, "96 or 128");
    shape = good;
    shape.kv_heads = 4;
    ASSERT_ERROR(shape_complete(&shape), STATUS_BAD_INPUT, "must divide the 6 heads");
    shape = good;
    shape.head_width = 80;
    ASSERT_ERROR(shape_complete(&shape), STATUS_BAD_INPUT, "64, 128 or 256 wide");
}
END_TEST

START_TEST(the_largest_benchmark_has_its_published_size) {
    ModelShape shape;
    ParameterList list;
    shape = example_tscale("e1280h20d42w1024");
    shape.vocab = 50257;
    ASSERT_OK(parameters_create(&shape, &list));
    ck_assert_double_eq_tol((double)(list.trained - list.embedding->rows * 1280), 1.44e9, 0.005e9);
    parameters_destroy(&list);
}
END_TEST

static double root_mean_square(const Example *example, int64_t layer, Role role) {
    const Parameter *item = parameters_find(&example->parameters, layer, role);
    double sum = 0;
    for (int64_t i = item->offset; i < item->offset + item->rows * item->cols; i++) {
        sum += example->weights[i] * example->weights[i];
    }
    return sqrt(sum / (double)(item->rows * item->cols));
}

// 0.03 is over five standard errors of the root mean square of 16,384 values.
START_TEST(initial_values_follow_the_recipe) {
    Example example = example_create("e128h1d2", 128, 1, 1);
    const int64_t counts[128] = {[5] = 871, [6] = 1};
    parameters_initialize(&example.parameters, 1, counts, example.weights);
    ck_assert_double_eq_tol(root_mean_square(&example, NO_LAYER, ROLE_EMBEDDING), 1, 0.03);
    ck_assert_double_eq_tol(root_mean_square(&example, 1, ROLE_ATTENTION_GATE) / 0.5, 1, 0.03);
    ck_assert(root_mean_square(&example, 0, ROLE_ATTENTION_OUT) == 0);
    ck_assert(root_mean_square(&example, 1, ROLE_MLP_DOWN) == 0);
    const float *bias =
        example.weights + parameters_find(&example.parameters, NO_LAYER, ROLE_HEAD_BIAS)->offset;
    ck_assert_double_eq_tol(bias[5], log(0.872), 1e-6);
    ck_assert_double_eq_tol(bias[7], log(0.001), 1e-6);
    example_destroy(&example);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, dims_may_be_spelt_in_any_order_and_case, 0, COUNT_OF(SPELLINGS));
    tcase_add_loop_test(tests, impossible_dims_are_refused_with_a_way_out, 0, COUNT_OF(IMPOSSIBLE));
    tcase_add_test(tests, impossible_llamas_are_refused);
    tcase_add_test(tests, the_largest_benchmark_has_its_published_size);
    tcase_add_test(tests, initial_values_follow_the_recipe);
}
