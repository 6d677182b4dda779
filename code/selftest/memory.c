// The cases of a back end's memory, and of `repeat`.
#include "selftest/cases.h"

// The second block is likely to be the memory of the first, which was left dirty.
static void try_allocate(Trial *trial, const void *parameters) {
    (void)parameters;
    enum { BYTES = 1000 };
    char host[BYTES];
    for (int round = 0; round < 2; round++) {
        void *memory;
        if (trial->ops->allocate(trial->backend, BYTES, &memory) != STATUS_OK) {
            trial_fail(trial, "%s", error_message());
            return;
        }
        const Status status = trial->ops->download(trial->backend, host, memory, BYTES);
        const bool zeroed = host[0] == 0 && memcmp(host, host + 1, BYTES - 1) == 0;
        if (status != STATUS_OK || !zeroed || (uintptr_t)memory % ARENA_ALIGNMENT != 0) {
            trial_fail(trial, "new memory is not zeroed and aligned");
        }
        trial->ops->upload(trial->backend, memory, memset(host, 1, BYTES), BYTES);
        trial->ops->release(trial->backend, memory, BYTES);
    }
}

static void try_zero(Trial *trial, const void *parameters) {
    (void)parameters;
    const Input floats = new_floats(trial, 3, 333, FILL_PLAIN);
    const Tensor middle = tensor_rows(floats.tensor, 1, 1);
    trial_bind(trial, (Workload){.tokens = 1});
    trial->ops->zero(trial->backend, middle.data, 333 * sizeof(float));
    expect_tensor(trial, "memory", middle, matrix_zeros(trial, 1, 333));
}

typedef struct {
    Backend *backend;
    Scatter op;
} Repeated;

static void enqueue_scatter(void *context) {
    Repeated *repeated = context;
    repeated->backend->ops->scatter(repeated->backend, &repeated->op);
}

// Every replay runs once, and sees what was uploaded before it.
static void try_repeat(Trial *trial, const void *parameters) {
    (void)parameters;
    const int32_t id = 0;
    const Input table = new_floats(trial, 1, GROUP_WIDTH, FILL_PLAIN);
    const Input row = new_floats(trial, 1, GROUP_WIDTH, FILL_PLAIN);
    Repeated repeated = {trial->backend,
                         {table.tensor, trial_upload(trial, &id, sizeof id), NULL, 1, row.tensor}};
    trial_bind(trial, (Workload){.tokens = 1, .backward = true});
    for (int round = 0; round < 3; round++) {
        matrix_add(row.values, 1, row.values);
        matrix_add(table.values, 1, write_tensor(trial, row.tensor, row.values));
        trial->ops->repeat(trial->backend, enqueue_scatter, &repeated);
    }
    expect_tensor(trial, "table", table.tensor, table.values);
}

void check_memory(Conformance *suite) {
    trial_run(suite, try_allocate, NULL, "memory/allocate");
    trial_run(suite, try_zero, NULL, "memory/zero");
    trial_run(suite, try_repeat, NULL, "repeat/scatter");
}
