// The memory traffic of a 1.5B model's step on an H100, by the back end's count of its launches.
// The pretended card drops its work, so the real sizes take a moment.
#include "base/size.h"
#include "cuda/doubles/doubles.h"
#include "support/small_trainer.h"

#include <stdio.h>

#define STEP                                                                                       \
    "train.batch=512", "train.micro_batch=16", "train.length=1024", "train.recompute=false",       \
        "precision.matmul=int8", "precision.rotate=false"

static const struct {
    const char *overrides[16];
    int64_t vocab;
    double most_bytes; // for each token
} MODELS[] = {
    {{STEP, "model.dims=e1280h20d42w1024"}, 50257, 26e6},
    {{STEP, "model.arch=llama", "model.layers=28", "model.width=1536", "model.ffn=8960",
      "model.heads=12", "model.kv_heads=2", "model.tied=true"},
     151936,
     22e6},
};

// Without work there are no results, so the checks before training are left out.
static Backend *open_idle_card(BackendOps *ops) {
    pretend_machine.capability = 90;
    pretend_machine.memory_bytes = (size_t)80 << 30;
    pretend_machine.idles = true;
    Backend *backend;
    ASSERT_OK(device_open(&(DeviceChoice){.device = "cuda"}, &backend));
    *ops = *backend->ops;
    ops->check_libraries = NULL;
    backend->ops = ops;
    return backend;
}

static void pack_updated(void *model, const Parameter *parameter) {
    weights_pack_after(&((Model *)model)->weights, parameter);
}

static Traffic traffic_of_step(Backend *backend, const TrainingPlan *plan) {
    Model *model;
    Optimizer *optimizer;
    ASSERT_OK(model_create(backend, &plan->model, &model));
    const OptimizerTarget target = {model->weights.parameters, model->weights.trained,
                                    model->weights.gradients, executor_step_input(model->executor),
                                    plan_optimizer_shard(plan)};
    ASSERT_OK(optimizer_create(backend, &plan->optimizer, &target, &optimizer));
    executor_set_batch(model->executor, &(Batch){plan->model.sequences, plan->model.length}, 0);

    const Traffic before = backend->ops->traffic(backend);
    double_counts.submissions = double_counts.fills = 0;
    executor_backward(model->executor);
    optimizer_enqueue(optimizer, (UpdateWatcher){pack_updated, model});
    ASSERT_OK(backend->ops->download(backend, NULL, NULL, 0));
    const Traffic after = backend->ops->traffic(backend);
    optimizer_destroy(optimizer);
    model_destroy(model);
    return (Traffic){after.launches - before.launches, after.bytes - before.bytes};
}

START_TEST(a_step_stays_within_its_traffic) {
    BackendOps ops;
    Backend *backend = open_idle_card(&ops);
    Settings settings;
    ModelShape shape;
    TrainingPlan plan;
    ASSERT_OK(settings_load(NULL, MODELS[_i].overrides, &settings));
    ASSERT_OK(settings_shape(&settings, MODELS[_i].vocab, &shape));
    ASSERT_OK(plan_training(backend, &shape, &settings, &plan));
    const Traffic traffic = traffic_of_step(backend, &plan);
    const double per_token = traffic.bytes / (double)(plan.model.sequences * plan.model.length);
    printf("%s: %.2f MB a token in %lld launches; %.1f GB planned\n",
           shape_description(&shape).text, per_token * 1e-6, (long long)traffic.launches,
           (double)plan.bytes * 1e-9);

    ck_assert_msg(traffic.launches == double_counts.submissions + double_counts.fills,
                  "%lld launches were counted, of %lld", (long long)traffic.launches,
                  (long long)(double_counts.submissions + double_counts.fills));
    ck_assert_double_le(per_token, MODELS[_i].most_bytes);
    settings_destroy(&settings);
    backend_close(backend);
}
END_TEST

// Two tokens of a norm read 4 + 2 bytes for each value, and write 4 + 1.
START_TEST(a_launch_counts_each_of_its_tensors) {
    BackendOps ops;
    Backend *backend = open_idle_card(&ops);
    Arena arena = {0};
    ASSERT_OK(ops.allocate(backend, 1 << 16, (void **)&arena.base));
    const Tensor x = tensor_take(&arena, FORMAT_FP32, 2, 128);
    const NormForward op = {{GROUP_WIDTH, GROUP_EPSILON},
                            x,
                            tensor_take(&arena, FORMAT_BF16, 2, 128),
                            x,
                            tensor_take(&arena, FORMAT_INT8, 2, 128)};
    const Traffic before = ops.traffic(backend);
    ops.norm_forward(backend, &op);
    ck_assert_double_eq(ops.traffic(backend).bytes - before.bytes, 2 * 128 * 11);
    ops.release(backend, arena.base, 1 << 16);
    backend_close(backend);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, a_step_stays_within_its_traffic, 0, COUNT_OF(MODELS));
    tcase_add_test(tests, a_launch_counts_each_of_its_tensors);
}
