// Whole steps: against the golden values, and the schedule and dropout that go into them.

#include "base/memory.h"
#include "base/size.h"
#include "store/safetensors.h"
#include "support/harness.h"
#include "train/trainer.h"

#include <stdio.h>

static const StoredTensor *find(const Safetensors *file, const char *prefix, const char *name) {
    char full[96];
    snprintf(full, sizeof full, "%s%s", prefix, name);
    const StoredTensor *tensor;
    ASSERT_OK(safetensors_find(file, full, &tensor));
    return tensor;
}

static Status fill_golden(void *file, int64_t step, const Batch *batch) {
    (void)step;
    const StoredTensor *tokens = find(file, "", "tokens");
    for (int64_t i = 0; i < batch->sequences * batch->length; i++) {
        float pair[2];
        ASSERT_OK(stored_tensor_read(tokens, i + i / batch->length, 2, pair));
        batch->tokens[i] = (int32_t)pair[0];
        batch->targets[i] = (int32_t)pair[1];
        batch->weights[i] = 1;
    }
    return STATUS_OK;
}

// Stored values repeat if they are too few. The caller frees the flat array.
static float *golden_weights(const Safetensors *file, const ParameterList *list) {
    float *weights;
    ASSERT_OK(ALLOCATE(&weights, list->floats));
    for (const Parameter *item = list->items; item < list->items + list->count; item++) {
        const StoredTensor *codes = find(file, "weight.", item->name);
        for (int64_t i = 0; i < item->rows * item->cols; i++) {
            ASSERT_OK(stored_tensor_read(codes, i % codes->count, 1, weights + item->offset + i));
        }
    }
    for (int64_t i = 0; i < list->floats; i++) {
        weights[i] /= 32;
    }
    return weights;
}

// The distance from the golden weights, as a part of the distance that they moved.
static double stepping_error(const StoredTensor *stepped, const float *before, const float *after) {
    double error = 0;
    double moved = 0;
    for (int64_t i = 0; i < stepped->count; i++) {
        float golden;
        ASSERT_OK(stored_tensor_read(stepped, i, 1, &golden));
        error += pow(after[i] - golden, 2);
        moved += pow(before[i] - golden, 2);
    }
    return sqrt(error / moved);
}

static Trainer *create_golden_trainer(Backend *backend, Safetensors *file) {
    const char *const overrides[] = {"model.dims=e256h2d4w80",   "train.batch=2",
                                     "train.length=96",          "precision.matmul=fp32",
                                     "precision.attention=fp32", NULL};
    Settings settings;
    ModelShape shape;
    TrainingPlan plan;
    Trainer *trainer;
    ASSERT_OK(settings_load(NULL, overrides, &settings));
    ASSERT_OK(settings_shape(&settings, 256, &shape));
    ASSERT_OK(plan_training(backend, &shape, &settings, &plan));
    ASSERT_OK(trainer_create(backend, &plan, (BatchSource){fill_golden, file}, &trainer));
    settings_destroy(&settings);
    return trainer;
}

static const char WHOLE_FILE[] = "tscale_golden.safetensors";

// tests/outside/test_tscale.py makes both files.
START_TEST(three_steps_match_the_golden_weights) {
    const char *path = _i == 0 ? OCTET_SOURCE_DIR "/tests/gpt/tscale_sample.safetensors"
                               : optional_data(WHOLE_FILE);
    Safetensors *file;
    Backend *backend;
    ASSERT_OK(safetensors_open(path, &file));
    ASSERT_OK(device_open(&(DeviceChoice){.device = "cpu", .threads = 1}, &backend));
    Trainer *trainer = create_golden_trainer(backend, file);
    Model *model = trainer_lend_model(trainer);
    const ParameterList *list = model->weights.parameters;
    float *before = golden_weights(file, list);
    ASSERT_OK(weights_load(&model->weights, flat_source(before)));

    float loss;
    ASSERT_OK(stored_tensor_read(find(file, "", "loss"), 0, 1, &loss));
    for (int step = 0; step < 3; step++) {
        StepOutcome outcome;
        ASSERT_OK(trainer_step(trainer, step, 0.01, &outcome));
        ck_assert(step > 0 || fabs(outcome.loss - loss) < 1e-4);
    }
    // A step is a normalised gradient, and fp32 gradients are good to 1e-3 of their norm.
    for (const Parameter *item = list->items; item->trained; item++) {
        const double error =
            stepping_error(find(file, "stepped.", item->name), before + item->offset,
                           model->weights.trained + item->trained_offset);
        ck_assert_msg(error < 1e-3, "%s is off by %g of its movement", item->name, error);
    }
    free(before);
    trainer_destroy(trainer);
    backend_close(backend);
    safetensors_close(file);
}
END_TEST

START_TEST(the_schedules_have_their_shapes) {
    const struct {
        ScheduleShape shape;
        int64_t warmup, step;
        double rate;
    } points[] = {
        {SCHEDULE_CONSTANT, 4, 0, 0.5}, {SCHEDULE_CONSTANT, 4, 3, 2},
        {SCHEDULE_CONSTANT, 0, 0, 2},   {SCHEDULE_CONSTANT, 4, 99, 2},
        {SCHEDULE_TAIL, 4, 60, 2},      {SCHEDULE_TAIL, 4, 80, 1},
        {SCHEDULE_TAIL, 4, 99, 0.05},   {SCHEDULE_TAIL, 162, 80, 0.5},
        {SCHEDULE_COSINE, 0, 0, 2},     {SCHEDULE_COSINE, 4, 50, 1.1},
        {SCHEDULE_COSINE, 4, 100, 0.2},
    };
    for (int i = 0; i < COUNT_OF(points); i++) {
        const Schedule schedule = {2, points[i].warmup, points[i].shape, 0.4, 0.1};
        ck_assert_double_eq_tol(
            schedule_rate(&schedule, points[i].step, (double)points[i].step / 100), points[i].rate,
            1e-9);
    }
}
END_TEST

enum { DRAWS = 10000 };
static const Dropout DROPOUT = {.seed = 3, .token_drop = 0.2, .channel_drop = 0.2};
static const double FIVE_SIGMA = 5 * 0.4 / 100; // of a mean of DRAWS draws with a chance of 0.2

START_TEST(dropped_tokens_depend_on_their_place_in_the_global_batch) {
    static int32_t whole[DRAWS];
    static int32_t second_half[DRAWS / 2];
    static int32_t next_step[DRAWS];
    dropout_tokens(&DROPOUT, 5, 0, 1, &(Batch){2, DRAWS / 2, whole});
    dropout_tokens(&DROPOUT, 5, DRAWS / 2, 1, &(Batch){1, DRAWS / 2, second_half});
    dropout_tokens(&DROPOUT, 6, 0, 1, &(Batch){2, DRAWS / 2, next_step});
    ck_assert_mem_eq(whole + DRAWS / 2, second_half, sizeof second_half);
    double dropped = 0;
    double dropped_twice = 0;
    for (int i = 0; i < DRAWS; i++) {
        dropped += whole[i];
        dropped_twice += whole[i] * next_step[i];
    }
    ck_assert_double_eq_tol(dropped / DRAWS, 0.2, FIVE_SIGMA);
    ck_assert_double_eq_tol(dropped_twice / DRAWS, 0.2 * 0.2, FIVE_SIGMA);
}
END_TEST

START_TEST(the_channel_mask_keeps_the_mean) {
    static float mask[DRAWS];
    dropout_channels(&DROPOUT, 5, DRAWS, mask);
    double sum = 0;
    for (int i = 0; i < DRAWS; i++) {
        ck_assert(mask[i] == 0 || mask[i] == 1.25F);
        sum += mask[i];
    }
    ck_assert_double_eq_tol(sum / DRAWS, 1, 1.25 * FIVE_SIGMA);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, three_steps_match_the_golden_weights, 0,
                        has_data_or_skips(WHOLE_FILE) ? 2 : 1);
    tcase_add_test(tests, the_schedules_have_their_shapes);
    tcase_add_test(tests, dropped_tokens_depend_on_their_place_in_the_global_batch);
    tcase_add_test(tests, the_channel_mask_keeps_the_mean);
}
