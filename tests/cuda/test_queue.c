// The order of work: uploads, graphs, and failures on the way.
#include "base/memory.h"
#include "base/random.h"
#include "cuda/backend.h"
#include "cuda/doubles/doubles.h"
#include "cuda/runtime/uploader.h"
#include "support/harness.h"

enum { TOKENS = 2, WIDTH = 32, MEMORY_BYTES = 1 << 20 };

// A round copies y = W * x out of scratch, for W the identity.
typedef struct {
    Backend *backend;
    Arena arena;
    Weight weight;
    Tensor x, y;
    int enqueued;
} Layer;

static Status layer_open(Layer *layer) {
    *layer = (Layer){0};
    TRY(cuda_open(0, &layer->backend));
    Backend *backend = layer->backend;
    Arena *arena = &layer->arena;
    TRY(backend->ops->allocate(backend, MEMORY_BYTES, (void **)&arena->base));
    layer->weight =
        (Weight){tensor_take(arena, FORMAT_FP32, WIDTH, WIDTH), 1, .max_tokens = TOKENS};
    layer->weight.packed =
        arena_take(arena, 1, backend->ops->packed_bytes(backend, &layer->weight));
    layer->x = tensor_take(arena, FORMAT_FP32, TOKENS, WIDTH);
    layer->y = tensor_take(arena, FORMAT_FP32, TOKENS, WIDTH);
    const Workload workload = {&layer->weight, 1, .tokens = TOKENS, .widest_row = WIDTH};
    void *scratch = arena_take(arena, 1, backend->ops->scratch_bytes(backend, &workload));
    TRY(backend->ops->bind_scratch(backend, &workload, scratch));

    float identity[WIDTH][WIDTH] = {{0}};
    for (int i = 0; i < WIDTH; i++) {
        identity[i][i] = 1;
    }
    backend->ops->upload(backend, layer->weight.master.data, identity, sizeof identity);
    backend->ops->pack_weight(backend, &layer->weight);
    return STATUS_OK;
}

static void layer_close(Layer *layer) {
    if (layer->backend != NULL) {
        layer->backend->ops->release(layer->backend, layer->arena.base, MEMORY_BYTES);
        backend_close(layer->backend);
    }
    ck_assert_int_eq(double_counts.live_objects, 0);
}

static void enqueue_round(void *context) {
    Layer *layer = context;
    const BackendOps *ops = layer->backend->ops;
    const Tensor product =
        ops->linear_forward(layer->backend, &(LinearForward){&layer->weight, layer->x, layer->y});
    ops->copy(layer->backend, &product, &layer->y);
    layer->enqueued++;
}

static void set_input(const Layer *layer, float value) {
    layer->backend->ops->upload(layer->backend, layer->x.data, &value, sizeof value);
}

static void repeat_round(Layer *layer) {
    layer->backend->ops->repeat(layer->backend, enqueue_round, layer);
}

static Status expect_output(const Layer *layer, float expected) {
    float value;
    TRY(layer->backend->ops->download(layer->backend, &value, layer->y.data, sizeof value));
    ck_assert_float_eq(value, expected);
    return STATUS_OK;
}

static Status run_rounds(Layer *layer, int rounds) {
    for (int round = 1; round <= rounds; round++) {
        set_input(layer, (float)round);
        repeat_round(layer);
        TRY(expect_output(layer, (float)round));
    }
    return STATUS_OK;
}

START_TEST(a_repeated_round_is_one_launch) {
    Layer layer;
    ASSERT_OK(layer_open(&layer));
    ASSERT_OK(run_rounds(&layer, 2));
    const DoubleCounts before = double_counts;
    ASSERT_OK(run_rounds(&layer, 5));
    ck_assert_int_eq(double_counts.submissions, before.submissions);
    ck_assert_int_eq(double_counts.graph_launches, before.graph_launches + 5);
    ck_assert_int_eq(double_counts.plans, 1);
    layer_close(&layer);
}
END_TEST

START_TEST(a_graph_is_not_used_for_other_work) {
    Layer layer;
    ASSERT_OK(layer_open(&layer));
    ASSERT_OK(run_rounds(&layer, 3));
    ck_assert_int_eq(layer.enqueued, 2);

    ck_assert(layer.backend->ops->use_plain_attention(layer.backend));
    ck_assert(!layer.backend->ops->use_plain_attention(layer.backend));
    ASSERT_OK(run_rounds(&layer, 3));
    ck_assert_int_eq(layer.enqueued, 4);

    Layer other = layer;
    other.y = tensor_take(&layer.arena, FORMAT_FP32, TOKENS, WIDTH);
    ASSERT_OK(run_rounds(&other, 3));
    layer_close(&layer);
}
END_TEST

START_TEST(without_memory_for_a_graph_rounds_run_call_by_call) {
    Layer layer;
    ASSERT_OK(layer_open(&layer));
    size_t unused = 0;
    size_t total = 0;
    ck_assert_int_eq(cudaMemGetInfo(&unused, &total), cudaSuccess);
    pretend_machine.memory_bytes = total - unused;
    ASSERT_OK(run_rounds(&layer, 4));
    ck_assert_int_eq(layer.enqueued, 4 + 1); // and the one capture
    ck_assert_int_eq(double_counts.graph_launches, 0);
    layer_close(&layer);
}
END_TEST

START_TEST(an_upload_neither_waits_for_a_round_nor_disturbs_it) {
    Layer layer;
    ASSERT_OK(layer_open(&layer));
    ASSERT_OK(run_rounds(&layer, 2));
    const int64_t completions = double_counts.completions;
    set_input(&layer, 7);
    repeat_round(&layer);
    set_input(&layer, 8);
    ck_assert_int_eq(double_counts.completions, completions);
    ASSERT_OK(expect_output(&layer, 7));
    repeat_round(&layer);
    ASSERT_OK(expect_output(&layer, 8));
    layer_close(&layer);
}
END_TEST

START_TEST(uploads_of_any_size_survive_the_reuse_of_their_stages) {
    const size_t total = (size_t)7 * UPLOAD_STAGE_BYTES;
    const size_t pieces[] = {1, 0, UPLOAD_STAGE_BYTES - 256, 3, 5 * UPLOAD_STAGE_BYTES / 2, 4097};
    uint64_t *sent;
    char *received;
    ASSERT_OK(ALLOCATE(&sent, (int64_t)total / 8));
    ASSERT_OK(ALLOCATE(&received, (int64_t)total));
    for (size_t i = 0; i < total / 8; i++) {
        sent[i] = random_bits(1, i);
    }
    Backend *backend;
    char *memory;
    ASSERT_OK(cuda_open(0, &backend));
    ASSERT_OK(backend->ops->allocate(backend, total, (void **)&memory));
    for (size_t done = 0, turn = 0; done < total; turn++) {
        const size_t piece = pieces[turn % 6] < total - done ? pieces[turn % 6] : total - done;
        backend->ops->upload(backend, memory + done, (char *)sent + done, piece);
        done += piece;
    }
    ASSERT_OK(backend->ops->download(backend, received, memory, total));
    ck_assert(memcmp(sent, received, total) == 0);
    backend->ops->release(backend, memory, total);
    backend_close(backend);
    free(sent);
    free(received);
}
END_TEST

// Each call to the runtime or to cuBLASLt fails in turn, until a whole run needs no more calls.
START_TEST(any_failed_call_is_reported_and_leaks_nothing) {
    int64_t call = 0;
    Status status;
    do {
        pretend_machine.failing_call = ++call;
        Layer layer;
        status = layer_open(&layer);
        status = status == STATUS_OK ? run_rounds(&layer, 3) : status;
        ck_assert_msg((status == STATUS_OK) == (pretend_machine.failing_call > 0), "call %d",
                      (int)call);
        pretend_machine.failing_call = 0;
        layer_close(&layer);
    } while (status != STATUS_OK);
    ck_assert_int_gt(call, 40);
}
END_TEST

START_TEST(a_fault_lasts_and_names_its_cause) {
    Layer layer;
    ASSERT_OK(layer_open(&layer));
    pretend_machine.failing_call = 5; // after a description and three layouts, the heuristic
    repeat_round(&layer);
    for (int i = 0; i < 2; i++) {
        ASSERT_ERROR(expect_output(&layer, 0), STATUS_FAILED,
                     "a 2 x 64 x 32 matmul in fp32: cuBLASLt has no algorithm");
    }
    layer_close(&layer);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_repeated_round_is_one_launch);
    tcase_add_test(tests, a_graph_is_not_used_for_other_work);
    tcase_add_test(tests, without_memory_for_a_graph_rounds_run_call_by_call);
    tcase_add_test(tests, an_upload_neither_waits_for_a_round_nor_disturbs_it);
    tcase_add_test(tests, uploads_of_any_size_survive_the_reuse_of_their_stages);
    tcase_add_test(tests, any_failed_call_is_reported_and_leaks_nothing);
    tcase_add_test(tests, a_fault_lasts_and_names_its_cause);
}
