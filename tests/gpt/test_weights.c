// The parameter store: what it holds of each parameter, and that no result depends on that.
#include "device/device.h"
#include "support/example_model.h"
#include "support/harness.h"

#include <stdlib.h>

static const Format MATMULS[] = {FORMAT_FP32, FORMAT_BF16, FORMAT_E4M3, FORMAT_INT8};

static Backend *open_cpu(void) {
    Backend *backend;
    ASSERT_OK(device_open(&(DeviceChoice){.device = "cpu", .threads = 2}, &backend));
    return backend;
}

static ModelPlan plan_in(const Backend *backend, ModelShape shape, Format matmul) {
    ModelPlan plan = {shape, .sequences = 2, .length = 9};
    PrecisionChoice choice = precision_choice((int)matmul, FORMAT_BF16);
    ASSERT_OK(model_resolve_precision(backend, shape.family, &choice, &plan.precision));
    return plan;
}

// Each family, with a head that is packed in several bands. The first llama has one band that holds
// the end of a parameter and the start of the next.
static ModelShape shape_for(int index) {
    ModelShape shapes[] = {example_llama(0), example_llama(1), example_tscale("e128h1d2w8"),
                           example_elman(SQUASH_TANH)};
    shapes[0].ffn = 3 << 10;
    shapes[index].vocab = (1 << 19) / shapes[index].width + 71;
    return shapes[index];
}

static float *logits_holding(const Example *example, Backend *backend, ModelPlan plan,
                             Holding holding) {
    plan.holding = holding;
    Model *model;
    ASSERT_OK(model_create(backend, &plan, &model));
    ASSERT_OK(weights_load(&model->weights, flat_source(example->weights)));
    executor_set_batch(model->executor,
                       &(Batch){plan.sequences, plan.length, .tokens = example->batch.tokens}, 0);
    float *logits = new_zeros(example->tokens * plan.shape.vocab);
    ASSERT_OK(executor_read_logits(model->executor, 0, example->tokens, logits));
    model_destroy(model);
    return logits;
}

START_TEST(logits_are_the_same_however_little_is_held) {
    Backend *backend = open_cpu();
    ModelPlan plan = plan_in(backend, shape_for(_i / 4), MATMULS[_i % 4]);
    Example example = example_of_shape(plan.shape, plan.sequences, plan.length);
    plan.training = true;
    float *expected = logits_holding(&example, backend, plan, HOLD_ALL);
    plan.training = false;
    for (Holding holding = HOLD_ALL; holding <= HOLD_ONE_LAYER; holding++) {
        float *logits = logits_holding(&example, backend, plan, holding);
        ck_assert_double_eq(relative_distance(logits, expected, example.tokens * plan.shape.vocab),
                            0);
        free(logits);
    }
    free(expected);
    example_destroy(&example);
    backend_close(backend);
}
END_TEST

START_TEST(a_frozen_layer_has_no_gradient_and_no_fp32_matrix) {
    Backend *backend = open_cpu();
    ModelPlan plan = plan_in(backend, shape_for(_i), FORMAT_INT8);
    Example example = example_of_shape(plan.shape, plan.sequences, plan.length);
    plan.training = true;
    ModelNeeds whole;
    ModelNeeds frozen;
    ASSERT_OK(model_needs(backend, &plan, &whole));
    plan.frozen = "1";
    ASSERT_OK(model_needs(backend, &plan, &frozen));
    Model *model;
    ASSERT_OK(model_create(backend, &plan, &model));
    ASSERT_OK(weights_load(&model->weights, flat_source(example.weights)));

    const ParameterList *list = model->weights.parameters;
    int64_t frozen_values = 0;
    for (const Parameter *item = list->items; item < list->items + list->count; item++) {
        if (item->layer == 1) {
            const Stored *stored = stored_of(&model->weights, item);
            ck_assert_ptr_null(stored->gradient.data);
            ck_assert(stored->values.data == NULL || item->is_vector);
            frozen_values += parameter_values(item);
        }
        float *values = new_zeros(parameter_values(item));
        ASSERT_OK(weights_read(&model->weights, item, 0, parameter_values(item), values));
        ck_assert_double_eq(
            relative_distance(values, example.weights + item->offset, parameter_values(item)), 0);
        free(values);
    }
    // Eight bytes are saved for each, and at most four are borrowed while the largest is packed.
    ck_assert_uint_le(frozen.bytes, whole.bytes - 4 * frozen_values);
    model_destroy(model);
    example_destroy(&example);
    backend_close(backend);
}
END_TEST

static Status read_until_layer_1(const void *weights, const Parameter *parameter, int64_t first_row,
                                 int64_t rows, float *values) {
    return parameter->layer == 1 && !parameter->is_vector
               ? BAD_INPUT("the disk is gone")
               : flat_source(weights).read(weights, parameter, first_row, rows, values);
}

START_TEST(a_layer_that_cannot_be_read_fails_the_pass) {
    Backend *backend = open_cpu();
    ModelPlan plan = plan_in(backend, example_llama(0), FORMAT_INT8);
    Example example = example_of_shape(plan.shape, plan.sequences, plan.length);
    plan.holding = HOLD_ONE_LAYER;
    Model *model;
    ASSERT_OK(model_create(backend, &plan, &model));
    ASSERT_OK(
        weights_load(&model->weights, (ParameterSource){read_until_layer_1, example.weights}));
    executor_set_batch(model->executor, &example.batch, 0);
    executor_forward(model->executor);
    float losses[2 * 9];
    ASSERT_ERROR(executor_read_losses(model->executor, losses), STATUS_BAD_INPUT, "disk is gone");
    model_destroy(model);
    example_destroy(&example);
    backend_close(backend);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, logits_are_the_same_however_little_is_held, 0, 16);
    tcase_add_loop_test(tests, a_frozen_layer_has_no_gradient_and_no_fp32_matrix, 0, 3);
    tcase_add_test(tests, a_layer_that_cannot_be_read_fails_the_pass);
}
