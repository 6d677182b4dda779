// code/cuda/cudnn/sdpa.cu with the real front end and the real cuDNN, as far as they go without a
// GPU: cuDNN chooses an engine, compiles its kernels and sizes its workspace. A description of the
// card takes the place of cuDNN's handle, and a run stops where the kernels would be launched.
#include "base/size.h"
#include "cuda/attention/cudnn.h"
#include "support/harness.h"

#include <cudnn_graph.h>
#include <stdio.h>

// The linker's --wrap sends the front end's look-ups to the second of these.
void *real_dlsym(void *library, const char *name) __asm__("__real_dlsym");
void *look_up(void *library, const char *name) __asm__("__wrap_dlsym");

static void *cudnn;
static int capability;

#define REAL(function) (__extension__(__typeof__(function) *) real_dlsym(cudnn, #function))

static cudnnBackendDescriptor_t described_card(void) {
    static cudnnBackendDescriptor_t card;
    char json[700];
    const int length = snprintf(
        json, sizeof json,
        "{\"deviceVer\":%d,\"deviceName\":\"\",\"multiProcessorCount\":132,\"warpSize\":32,"
        "\"maxSharedMemoryPerBlock\":49152,\"maxSharedMemoryPerBlockOptin\":232448,"
        "\"reservedSharedMemoryPerBlock\":1024,\"maxRegistersPerSM\":65536,\"maxCtasPerSM\":32,"
        "\"maxThreadsPerBlock\":1024,\"maxThreadsPerSM\":2048,\"regsPerBlock\":65536,"
        "\"totalGlobalMem\":85000000000,\"smClockRateKHz\":1980000,\"memClockRateKHz\":2619000,"
        "\"l2CacheSize\":52428800,\"maxGridSize\":[2147483647,65535,65535],"
        "\"maxBlockSize\":[1024,1024,64],\"pciDeviceId\":0,\"isTccDriver\":0,"
        "\"supportCoopLaunch\":1,\"cudaDeviceId\":0,\"driverVer\":%d}",
        10 * capability, CUDART_VERSION);
    if (card == NULL) {
        REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &card);
        REAL(cudnnBackendSetAttribute)
        (card, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, length, json);
        ck_assert_int_eq(REAL(cudnnBackendFinalize)(card), CUDNN_STATUS_SUCCESS);
    }
    return card;
}

static cudnnStatus_t set_card(cudnnBackendDescriptor_t descriptor,
                              cudnnBackendAttributeName_t name) {
    cudnnBackendDescriptor_t card = described_card();
    return REAL(cudnnBackendSetAttribute)(descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                          (const void *)&card);
}

static void *given_pointers[64]; // by the last run
static int64_t given_count;

static cudnnStatus_t set_attribute(cudnnBackendDescriptor_t descriptor,
                                   cudnnBackendAttributeName_t name,
                                   cudnnBackendAttributeType_t type, int64_t count,
                                   const void *values) {
    switch (name) {
    case CUDNN_ATTR_OPERATIONGRAPH_HANDLE: return CUDNN_STATUS_SUCCESS;
    case CUDNN_ATTR_EXECUTION_PLAN_HANDLE:
        return set_card(descriptor, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
    case CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH:
        set_card(descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
        break;
    case CUDNN_ATTR_ENGINE_OPERATION_GRAPH:
        set_card(descriptor, CUDNN_ATTR_ENGINE_DEVICEPROP);
        break;
    case CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS:
        ck_assert_int_le(given_count = count, COUNT_OF(given_pointers));
        memcpy((void *)given_pointers, values, (size_t)count * sizeof(void *));
        break;
    default: break;
    }
    return REAL(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
}

static cudnnStatus_t create_handle(cudnnHandle_t *handle) {
    *handle = (cudnnHandle_t)&capability;
    return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t get_stream(cudnnHandle_t handle, cudaStream_t *stream) {
    (void)handle;
    *stream = NULL;
    return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t do_nothing(void) {
    return CUDNN_STATUS_SUCCESS;
}

void *look_up(void *library, const char *name) {
    const struct {
        const char *name;
        void *function;
    } replaced[] = {
        {"cudnnBackendSetAttribute", __extension__(void *) set_attribute},
        {"cudnnCreate", __extension__(void *) create_handle},
        {"cudnnGetStream", __extension__(void *) get_stream},
        {"cudnnSetStream", __extension__(void *) do_nothing},
        {"cudnnDestroy", __extension__(void *) do_nothing},
        {"cudnnBackendExecute", __extension__(void *) do_nothing},
    };
    if (strncmp(name, "cuda", 4) == 0) {
        return NULL; // as on a machine without a shared libcudart
    }
    for (int64_t i = 0; i < COUNT_OF(replaced); i++) {
        if (strcmp(name, replaced[i].name) == 0) {
            cudnn = library;
            return replaced[i].function;
        }
    }
    return real_dlsym(library, name);
}

static int64_t times_given(const void *pointer) {
    int64_t times = 0;
    for (int64_t i = 0; i < given_count; i++) {
        times += given_pointers[i] == pointer;
    }
    return times;
}

// clang-format off
#define SIZES(count, queries, q_heads, kv, width) .sequences = (count), .length = (queries), .window = (queries), \
    .heads = (q_heads), .kv_heads = (kv), .head_width = (width), .value_width = (width), .scale = 0.1F
#define QWEN SIZES(16, 1024, 12, 2, 128), .format = FORMAT_BF16, .sees_self = true
#define TSCALE SIZES(16, 1024, 20, 20, 128), .format = FORMAT_BF16, .null_slot = true

enum { QUICK_CASES = 2 };

static const struct {
    int capability;
    AttentionShape shape;
} CASES[] = {
    {90,  {QWEN}},
    {90,  {TSCALE}},
    {90,  {SIZES(3, 1030, 9, 3,  64), .format = FORMAT_FP16, .sees_self = true}},
    {90,  {SIZES(1,    2, 1, 1,  64), .format = FORMAT_FP16, .null_slot = true}},
    {90,  {SIZES(8, 4096, 32, 8, 128), .format = FORMAT_BF16, .sees_self = true}},
    {90,  {SIZES(512, 64, 2, 1,  64), .format = FORMAT_BF16, .sees_self = true}},
    {100, {QWEN}},
    {100, {TSCALE}},
};
// clang-format on

// As in a model, where a row has every run of heads.
static SdpaShape with_strides(SdpaShape shape) {
    for (int which = 0; which < SDPA_TENSORS; which++) {
        shape.strides[which] = 2 * (shape.heads + shape.kv_heads) * shape.width;
    }
    shape.strides[SDPA_OUT] = shape.strides[SDPA_D_OUT] = shape.heads * shape.width;
    shape.strides[SDPA_LOG_SUMS] = shape.heads;
    return shape;
}

static void try_pass(Sdpa *sdpa, const Workload *workload) {
    _Alignas(ARENA_ALIGNMENT) static char never_read[SDPA_TENSORS][ARENA_ALIGNMENT];
    CudnnScratch scratch = cudnn_take_scratch(&(Arena){0}, capability, workload);
    const SdpaShape shape = with_strides(scratch.largest);
    const SdpaPlan *plan;
    size_t bytes;
    ASSERT_OK(sdpa_plan(sdpa, &shape, &plan, &bytes));
    ck_assert_uint_le(bytes, scratch.workspace_bytes);
    // On Hopper the deterministic backward pass keeps dS, and the other does not.
    const int64_t scores = shape.slots * shape.heads * shape.length * shape.length;
    ck_assert_uint_ge(bytes, shape.backward && capability == 90 ? 2 * (size_t)scores : 0);

    SdpaMemory memory = {.lengths = (int32_t *)&never_read[0][32],
                         .null_scores = (float *)&never_read[0][48],
                         .workspace = &never_read[SDPA_TENSORS - 1][128]};
    for (int which = 0; which < SDPA_TENSORS; which++) {
        memory.tensors[which] = never_read[which];
        memory.offsets[which] = (int64_t *)&never_read[which][16];
    }
    ASSERT_OK(sdpa_run(sdpa, plan, &memory));
    for (int which = 0; which < SDPA_TENSORS; which++) {
        ck_assert_int_eq(times_given(memory.tensors[which]), which < sdpa_tensor_count(&shape));
        ck_assert_int_eq(times_given(memory.offsets[which]), which < sdpa_tensor_count(&shape));
    }
    ck_assert_int_eq(times_given(memory.lengths), 2);
    ck_assert_int_eq(times_given(memory.null_scores), shape.null_slot && !shape.backward);
}

static Sdpa *open_for(int card) {
    capability = card;
    int version;
    Sdpa *sdpa;
    ASSERT_OK(sdpa_load(&version));
    ASSERT_OK(sdpa_open(NULL, capability, &sdpa));
    return sdpa;
}

START_TEST(cudnn_takes_both_passes_within_the_planned_workspace) {
    Sdpa *sdpa = open_for(CASES[_i].capability);
    try_pass(sdpa, &(Workload){.attention = CASES[_i].shape});
    try_pass(sdpa, &(Workload){.attention = CASES[_i].shape, .backward = true});
    sdpa_close(sdpa);
}
END_TEST

// If this fails, attention/cudnn.c can offer it more cards.
START_TEST(other_cards_have_no_deterministic_backward_pass) {
    Sdpa *sdpa = open_for(_i == 0 ? 89 : 120);
    const Workload workload = {.attention = {QWEN}, .backward = true};
    const SdpaShape shape = with_strides(cudnn_take_scratch(&(Arena){0}, 90, &workload).largest);
    const SdpaPlan *plan;
    size_t bytes;
    ASSERT_ERROR(sdpa_plan(sdpa, &shape, &plan, &bytes), STATUS_FAILED, "not supported");
    sdpa_close(sdpa);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, cudnn_takes_both_passes_within_the_planned_workspace, 0,
                        full_tests() ? COUNT_OF(CASES) : QUICK_CASES);
    tcase_add_loop_test(tests, other_cards_have_no_deterministic_backward_pass, 0, 2);
}
