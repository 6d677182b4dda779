// Reading a text piece by piece gives the logits of one whole pass.
#include "base/memory.h"
#include "base/random.h"
#include "base/size.h"
#include "device/device.h"
#include "gpt/model.h"
#include "support/example_model.h"
#include "support/harness.h"

enum { VOCAB = 67, TOKENS = 150 };

typedef struct {
    const Family *family;
    Format matmul, cache; // for elman, the recurrence's format stands for the cache's
    double tolerance;     // on the logits' error, relative to their norm
} Case;

// In fp32 only the order of sums differs: 2^-24 a term, over a few hundred terms and 4 layers. An
// 8-bit rounding has a relative error of up to 2^-4 (e4m3) or about 2^-7 (int8), and a difference
// in the last bit can flip it.
static const Case CASES[] = {
    {&tscale_family, FORMAT_FP32, FORMAT_FP32, 1e-5},
    {&llama_family, FORMAT_FP32, FORMAT_FP32, 1e-5},
    {&tscale_family, FORMAT_FP32, FORMAT_BF16, 0x1p-8},
    {&llama_family, FORMAT_FP32, FORMAT_E4M3, 0x1p-4},
    {&tscale_family, FORMAT_INT8, FORMAT_BF16, 0x1p-5},
    {&llama_family, FORMAT_BF16, FORMAT_BF16, 0x1p-6},
    {&elman_family, FORMAT_FP32, FORMAT_FP32, 1e-5},
    {&elman_family, FORMAT_INT8, FORMAT_BF16, 0x1p-5},
};

static ModelPlan plan_for(const Case *test) {
    ModelPlan plan = {.sequences = 1, .length = TOKENS};
    if (test->family == &tscale_family) {
        plan.shape = example_tscale("e128h1d4w20");
    } else if (test->family == &elman_family) {
        plan.shape = example_elman(SQUASH_TANH);
    } else {
        plan.shape = (ModelShape){&llama_family, .width = 96,       .layers = 2,
                                  .heads = 6,    .kv_heads = 2,     .head_width = 64,
                                  .ffn = 160,    .rope_theta = 1e4, .norm_epsilon = 1e-5};
    }
    plan.shape.vocab = VOCAB;
    PrecisionChoice choice = precision_choice((int)test->matmul, FORMAT_FP32);
    choice.elementwise = test->family == &elman_family ? (int)test->cache : (int)FORMAT_FP32;
    ASSERT_OK(precision_resolve(&choice, &plan.precision));
    return plan;
}

// Every matrix is drawn, so that attention counts.
static Model *random_model(Backend *backend, const ModelPlan *plan) {
    Model *model;
    ASSERT_OK(model_create(backend, plan, &model));
    const ParameterList *list = model->weights.parameters;
    float *weights;
    ASSERT_OK(ALLOCATE(&weights, list->floats));
    for (const Parameter *item = list->items; item < list->items + list->count; item++) {
        const bool unit =
            plan->shape.family == &tscale_family || item->is_vector || item == list->embedding;
        for (int64_t i = item->offset; i < item->offset + item->rows * item->cols; i++) {
            weights[i] = random_normal(1, i) * (unit ? 0.7F : 1 / sqrtf((float)item->cols));
        }
    }
    ASSERT_OK(weights_load(&model->weights, flat_source(weights)));
    free(weights);
    return model;
}

static double relative_error(const float *got, const float *expected) {
    double error = 0;
    double norm = 0;
    for (int i = 0; i < VOCAB; i++) {
        error += pow(got[i] - expected[i], 2);
        norm += pow(expected[i], 2);
    }
    return sqrt(error / norm);
}

static void check_pieces(ModelPlan plan, const Case *test) {
    static float whole[TOKENS][VOCAB];
    int32_t tokens[TOKENS];
    for (int i = 0; i < TOKENS; i++) {
        tokens[i] = (int32_t)(random_bits(2, i) % VOCAB);
    }
    Backend *backend;
    ASSERT_OK(device_open(&(DeviceChoice){.device = "cpu", .threads = 2}, &backend));
    Model *model = random_model(backend, &plan);
    executor_set_batch(model->executor, &(Batch){1, TOKENS, .tokens = tokens}, 0);
    ASSERT_OK(executor_read_logits(model->executor, 0, TOKENS, whole[0]));
    model_destroy(model);

    // tscale's window is passed many times over, and a piece of 19 takes three passes.
    plan.length = 8;
    plan.context = TOKENS;
    plan.cache = test->cache;
    model = random_model(backend, &plan);
    float logits[VOCAB];
    ASSERT_OK(executor_extend(model->executor, &model->cache, tokens + 40, 30, logits));
    cache_rewind(&model->cache);
    Cache other; // takes turns with the first, on another text
    ASSERT_OK(cache_plan(&model->weights, &other));
    ASSERT_OK(cache_allocate(&other));
    for (int64_t done = 0, piece = 0; done < TOKENS; piece++) {
        const int64_t count = min_i64(piece % 16 == 2 ? 19 : 1, TOKENS - done);
        ASSERT_OK(executor_extend(model->executor, &other, tokens + piece, 2, logits));
        ASSERT_OK(executor_extend(model->executor, &model->cache, tokens + done, count, logits));
        done += count;
        ck_assert_double_lt(relative_error(logits, whole[done - 1]), test->tolerance);
    }
    cache_destroy(&other);
    model_destroy(model);
    backend_close(backend);
}

START_TEST(pieces_give_the_logits_of_a_whole_pass) {
    check_pieces(plan_for(&CASES[_i]), &CASES[_i]);
}
END_TEST

START_TEST(so_they_do_in_the_relatives_of_llama) {
    ModelPlan plan = plan_for(&CASES[1]);
    plan.shape = example_relative(_i);
    plan.shape.positions *= 2; // for the second text, which grows twice as fast
    check_pieces(plan, &CASES[1]);
}
END_TEST

START_TEST(memory_follows_the_windows_or_the_state_and_not_the_context) {
    Backend *backend;
    ASSERT_OK(device_open(&(DeviceChoice){.device = "cpu"}, &backend));
    ModelPlan plan = plan_for(&(Case){.family = _i == 0 ? &tscale_family : &elman_family});
    ModelNeeds needs[2];
    plan.context = 100;
    ASSERT_OK(model_needs(backend, &plan, &needs[0]));
    plan.context = 100000;
    ASSERT_OK(model_needs(backend, &plan, &needs[1]));
    ck_assert_uint_eq(needs[0].bytes, needs[1].bytes);
    backend_close(backend);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, so_they_do_in_the_relatives_of_llama, 0, EXAMPLE_RELATIVES);
    tcase_add_loop_test(tests, pieces_give_the_logits_of_a_whole_pass, 0, COUNT_OF(CASES));
    tcase_add_loop_test(tests, memory_follows_the_windows_or_the_state_and_not_the_context, 0, 2);
}
