// liboctet on two GPUs. The doubles abort when work comes from a thread that has the other one.
#include "octet.h"

#include "base/file.h"
#include "cuda/doubles/doubles.h"
#include "support/harness.h"

#include <cuda_runtime_api.h>
#include <pthread.h>

enum { VOCAB = 256 };

#define ASSERT_DONE(call) ck_assert_msg((call) == OCTET_OK, "%s: %s", #call, octet_error())

static int current_device(void) {
    int index = -1;
    cudaGetDevice(&index);
    return index;
}

static void train(const char *device, OctetOnStep on_step, void *user) {
    static const char TEXT[] = "one two three four five six";
    pretend_machine.cards = 2;
    ASSERT_OK(file_write("text.txt", TEXT, strlen(TEXT)));
    const char *const settings[] = {"model.arch=llama",
                                    "model.width=64",
                                    "model.layers=1",
                                    "model.ffn=32",
                                    "data.train=text.txt",
                                    "data.val_fraction=0",
                                    "train.batch=1",
                                    "train.length=4",
                                    "train.steps=3",
                                    "run.dir=run",
                                    "run.threads=1",
                                    device,
                                    NULL};
    ASSERT_DONE(octet_train(NULL, settings, false, on_step, user));
}

static OctetModel *open_on(const char *device) {
    OctetModel *model;
    ASSERT_DONE(octet_open("run", (const char *[]){device, NULL}, &model));
    return model;
}

typedef struct {
    OctetModel *model;
    float logits[VOCAB];
} Reading;

static void *read_logits(void *context) {
    Reading *reading = context;
    ASSERT_DONE(octet_logits(reading->model, (int32_t[]){'o', 'n'}, 2, reading->logits));
    return NULL;
}

static void *close_model(void *model) {
    octet_close(model);
    return NULL;
}

static void on_new_thread(void *(*work)(void *), void *context) {
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, work, context), 0);
    pthread_join(thread, NULL);
}

START_TEST(models_on_two_gpus_serve_any_thread) {
    train("run.device=cpu", NULL, NULL);
    Reading readings[] = {{open_on("run.device=cuda:0")}, {open_on("run.device=cuda:1")}};
    read_logits(&readings[0]);
    read_logits(&readings[1]);
    ck_assert_mem_eq(readings[0].logits, readings[1].logits, sizeof readings->logits);

    Reading elsewhere = {readings[1].model};
    on_new_thread(read_logits, &elsewhere);
    ck_assert_mem_eq(elsewhere.logits, readings[0].logits, sizeof elsewhere.logits);
    on_new_thread(close_model, readings[1].model);
    octet_close(readings[0].model);
    ck_assert_int_eq(double_counts.live_objects, 0);
}
END_TEST

static bool choose_first_gpu(void *calls) {
    ++*(int *)calls;
    return cudaSetDevice(0) == cudaSuccess;
}

static bool choose_at_step(void *calls, const OctetProgress *progress) {
    (void)progress;
    return choose_first_gpu(calls);
}

static bool choose_at_text(void *calls, const char *text, size_t size) {
    (void)text, (void)size;
    return choose_first_gpu(calls);
}

START_TEST(the_callers_gpu_and_the_models_do_not_disturb_each_other) {
    ck_assert_int_eq(cudaSetDevice(0), cudaSuccess);
    int calls = 0;
    train("run.device=cuda:1", choose_at_step, &calls);
    ck_assert_int_eq(calls, 3);
    ck_assert_int_eq(current_device(), 0);

    Reading reading = {open_on("run.device=cuda:1")};
    ck_assert_int_eq(current_device(), 0);
    read_logits(&reading);
    ck_assert_int_eq(current_device(), 0);
    ASSERT_DONE(octet_generate(reading.model, "one", &(OctetSampling){.most_tokens = 6},
                               choose_at_text, &calls));
    ck_assert_int_gt(calls, 4);
    ck_assert_int_eq(current_device(), 0);
    octet_close(reading.model);
    ck_assert_int_eq(current_device(), 0);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, models_on_two_gpus_serve_any_thread);
    tcase_add_test(tests, the_callers_gpu_and_the_models_do_not_disturb_each_other);
}
