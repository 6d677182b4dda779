// Choosing a device, and what is said when a GPU cannot do what is asked.
#include "base/size.h"
#include "cuda/doubles/doubles.h"
#include "cuda/state.h"
#include "device/device.h"
#include "emulator/emulator.h"
#include "support/harness.h"
#include "train/pass_size.h"

static Backend *open_device(const char *name) {
    Backend *backend;
    ASSERT_OK(device_open(&(DeviceChoice){.device = name, .threads = 1}, &backend));
    return backend;
}

static void expect_description(const char *name, bool is_cuda, const char *words) {
    Backend *backend = open_device(name);
    ck_assert((strcmp(backend->traits.kernels, "cuda") == 0) == is_cuda);
    ck_assert_msg(strstr(backend->description, words) != NULL, "%s", backend->description);
    backend_close(backend);
}

START_TEST(names_pick_their_devices) {
    pretend_machine.cards = 2;
    expect_description(NULL, true, "cuda:0 (emulated GPU, sm_89");
    expect_description("Auto", true, "cuda:0");
    expect_description("cuda", true, "cuda:0");
    expect_description("CUDA:1", true, "cuda:1");
    expect_description("cpu", false, "cpu");
    ck_assert_int_eq(double_counts.live_objects, 0);

    Backend *backend;
    ASSERT_ERROR(device_open(&(DeviceChoice){.device = "cuda:2"}, &backend), STATUS_BAD_INPUT,
                 "the last one here is cuda:1");
}
END_TEST

static const char *const BAD_NAMES[] = {"gpu",     "",        "cuda:",  "cuda:-1",
                                        "cuda:1x", "cuda: 0", "cudart", "cuda:4294967296"};

START_TEST(other_names_are_refused) {
    Backend *backend;
    ASSERT_ERROR(device_open(&(DeviceChoice){.device = BAD_NAMES[_i]}, &backend), STATUS_BAD_INPUT,
                 "is not auto, cpu, cuda or cuda:N");
}
END_TEST

static const struct {
    int driver_version, cards, capability;
    bool has_cublaslt, has_kernels;
    const char *words;
} UNUSABLE[] = {
    {0, 0, 89, true, true, "no NVIDIA driver is installed"},
    {11080, 1, 89, true, true, "the NVIDIA driver runs CUDA 11.8"},
    {CUDART_VERSION, 0, 89, true, true, "offers no GPU"},
    {CUDART_VERSION, 1, 75, true, true, "has compute capability 7.5, and octet needs 8.0"},
    {CUDART_VERSION, 1, 89, false, true, "cannot load libcublasLt.so."},
    {CUDART_VERSION, 1, 86, true, false, "-DCMAKE_CUDA_ARCHITECTURES=86"},
};

START_TEST(an_unusable_gpu_is_explained) {
    pretend_machine.driver_version = UNUSABLE[_i].driver_version;
    pretend_machine.cards = UNUSABLE[_i].cards;
    pretend_machine.capability = UNUSABLE[_i].capability;
    pretend_machine.cublaslt = UNUSABLE[_i].has_cublaslt ? LIBRARY_DOUBLE : LIBRARY_MISSING;
    if (!UNUSABLE[_i].has_kernels) {
        emulator_settings.shared_bytes_limit = 0; // the emulator's one way to refuse a kernel
    }
    Backend *backend;
    ASSERT_ERROR(device_open(&(DeviceChoice){.device = "cuda"}, &backend), STATUS_BAD_INPUT,
                 UNUSABLE[_i].words);
    ck_assert(strstr(error_message(), "though cpu can") != NULL);
    expect_description("auto", false, UNUSABLE[_i].words);
    ck_assert_int_eq(double_counts.live_objects, 0);
}
END_TEST

static const struct {
    int capability;
    Format matmul, attention;
} DEFAULTS[] = {
    {80, FORMAT_INT8, FORMAT_BF16},  {86, FORMAT_INT8, FORMAT_BF16},
    {89, FORMAT_INT8, FORMAT_E4M3},  {90, FORMAT_INT8, FORMAT_BF16},
    {100, FORMAT_E4M3, FORMAT_BF16}, {120, FORMAT_INT8, FORMAT_E4M3},
};

START_TEST(each_card_accepts_its_default_formats) {
    pretend_machine.capability = DEFAULTS[_i].capability;
    Backend *backend = open_device("cuda");
    PrecisionChoice choice = precision_choice(PRECISION_AUTO, PRECISION_AUTO);
    Precision precision;
    ASSERT_OK(backend_resolve_precision(backend, &choice, &precision));
    ck_assert_int_eq(precision.linear.matmul, DEFAULTS[_i].matmul);
    ck_assert_int_eq(precision.attention, DEFAULTS[_i].attention);
    backend_close(backend);
}
END_TEST

START_TEST(fp8_on_an_older_card_lists_what_it_has) {
    pretend_machine.capability = 86;
    Backend *backend = open_device("cuda");
    Precision precision;
    PrecisionChoice choice = precision_choice(FORMAT_E4M3, FORMAT_BF16);
    ASSERT_ERROR(backend_resolve_precision(backend, &choice, &precision), STATUS_BAD_INPUT,
                 "has 8.6; it can run int8, fp16, bf16 or fp32");
    choice = precision_choice(FORMAT_INT8, FORMAT_E4M3);
    ASSERT_ERROR(backend_resolve_precision(backend, &choice, &precision), STATUS_BAD_INPUT,
                 "precision.attention = fp8");
    choice = precision_choice(FORMAT_INT8, FORMAT_BF16);
    choice.head = FORMAT_E4M3;
    ASSERT_ERROR(backend_resolve_precision(backend, &choice, &precision), STATUS_BAD_INPUT,
                 "precision.head = fp8");
    backend_close(backend);
}
END_TEST

START_TEST(too_much_memory_is_refused_and_does_no_harm) {
    pretend_machine.memory_bytes = 300 << 20;
    Backend *backend = open_device("cuda");
    const size_t room = backend->ops->free_bytes(backend);
    void *memory;
    ASSERT_ERROR(backend->ops->allocate(backend, room + 1, &memory), STATUS_BAD_INPUT,
                 "train.micro_batch");
    pretend_machine.failing_call = 2; // another program gets there first
    ASSERT_ERROR(backend->ops->allocate(backend, room, &memory), STATUS_BAD_INPUT, "cannot take");

    ASSERT_OK(backend->ops->allocate(backend, room, &memory));
    ck_assert_uint_eq(backend->ops->free_bytes(backend), 0);
    backend->ops->release(backend, memory, room);
    ASSERT_OK(backend->ops->download(backend, NULL, NULL, 0));
    backend_close(backend);
}
END_TEST

static const struct {
    Libraries allowed;
    bool epilogues, attention;
} LIBRARY_CHOICES[] = {{LIBRARIES_ALL, true, true},
                       {LIBRARIES_MATMUL, true, false},
                       {LIBRARIES_ATTENTION, false, true},
                       {LIBRARIES_NONE, false, false}};

START_TEST(a_gpu_and_its_planner_forgo_the_libraries_that_are_not_allowed) {
    const DeviceChoice choice = {
        .device = "cuda", .plan_only = true, .libraries = LIBRARY_CHOICES[_i].allowed};
    for (int absent = 0; absent < 2; absent++) {
        pretend_machine.driver_version *= !absent;
        Backend *backend;
        ASSERT_OK(device_open(&choice, &backend));
        ck_assert(as_cuda(backend)->uses[LIBRARY_EPILOGUES] == LIBRARY_CHOICES[_i].epilogues);
        ck_assert(as_cuda(backend)->uses[LIBRARY_ATTENTION] == LIBRARY_CHOICES[_i].attention);
        backend_close(backend);
    }
}
END_TEST

static size_t bytes_in_use;

static size_t free_beside_others(const Backend *backend) {
    return backend->card_bytes - bytes_in_use;
}

// A sequence of this model takes about 100 MB, and the batch has no divisor to round to.
static int64_t chosen_pass(Backend *backend, size_t megabytes) {
    const char *const overrides[] = {"model.dims=e512h3d8w1024", "train.length=1024",
                                     "train.batch=1009", NULL};
    bytes_in_use = megabytes << 20;
    Settings settings;
    ModelShape shape;
    TrainingPlan plan;
    ASSERT_OK(settings_load(NULL, overrides, &settings));
    ASSERT_OK(settings_shape(&settings, 256, &shape));
    ASSERT_OK(plan_training(backend, &shape, &settings, &plan));
    ASSERT_OK(pass_size_settle(backend, NULL, &settings, &plan));
    ck_assert_uint_lt(plan.bytes, free_beside_others(backend));
    settings_destroy(&settings);
    return plan.model.micro_batch;
}

START_TEST(memory_in_use_changes_a_chosen_pass_only_in_large_steps) {
    pretend_machine.memory_bytes = (size_t)6 << 30;
    Backend *backend = open_device("cuda");
    BackendOps ops = *backend->ops;
    ops.free_bytes = free_beside_others;
    backend->ops = &ops;
    const int64_t idle = chosen_pass(backend, 500);
    ck_assert_int_eq(chosen_pass(backend, 1400), idle);
    ck_assert_int_lt(chosen_pass(backend, 1800), idle);
    backend_close(backend);
}
END_TEST

START_TEST(a_plan_without_a_gpu_has_the_sizes_of_one_with) {
    const Recipe recipe = {FORMAT_INT8, FORMAT_INT8, FORMAT_INT8, FORMAT_INT8};
    const Weight weight = {tensor_of_floats(NULL, 50257, 1280), 1, recipe, 2048, true};
    const Workload workload = {&weight, 1, .tokens = 2048, .widest_row = 50257, .backward = true};
    Backend *gpu = open_device("cuda");
    pretend_machine.driver_version = 0;
    Backend *planner;
    ASSERT_OK(device_open(&(DeviceChoice){.device = "cuda", .plan_only = true}, &planner));
    ck_assert_uint_eq(planner->ops->packed_bytes(planner, &weight),
                      gpu->ops->packed_bytes(gpu, &weight));
    ck_assert_uint_eq(planner->ops->scratch_bytes(planner, &workload),
                      gpu->ops->scratch_bytes(gpu, &workload));
    void *memory;
    ASSERT_ERROR(planner->ops->allocate(planner, 1, &memory), STATUS_FAILED, "no GPU");
    backend_close(planner);
    backend_close(gpu);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, names_pick_their_devices);
    tcase_add_loop_test(tests, other_names_are_refused, 0, COUNT_OF(BAD_NAMES));
    tcase_add_loop_test(tests, an_unusable_gpu_is_explained, 0, COUNT_OF(UNUSABLE));
    tcase_add_loop_test(tests, each_card_accepts_its_default_formats, 0, COUNT_OF(DEFAULTS));
    tcase_add_test(tests, fp8_on_an_older_card_lists_what_it_has);
    tcase_add_test(tests, too_much_memory_is_refused_and_does_no_harm);
    tcase_add_loop_test(tests, a_gpu_and_its_planner_forgo_the_libraries_that_are_not_allowed, 0,
                        COUNT_OF(LIBRARY_CHOICES));
    tcase_add_test(tests, memory_in_use_changes_a_chosen_pass_only_in_large_steps);
    tcase_add_test(tests, a_plan_without_a_gpu_has_the_sizes_of_one_with);
}
