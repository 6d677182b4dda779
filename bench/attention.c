// Times attention's passes on one device, in each format that it has. attention.py runs this.
//
//     bench_attention DEVICE SEQUENCES LENGTH HEADS HEAD_WIDTH
//
// Prints the device, then a line for each case: its name, its window, and the seconds of each pass.
#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/size.h"
#include "device/device.h"

#include <stdio.h>

typedef struct {
    const char *name;
    Format format;
    int passes;
    bool plain;
} Arithmetic;

// There is no way back from the plain kernels, so they come last.
static const Arithmetic ARITHMETICS[] = {
    {"bf16", FORMAT_BF16, 1, false},      {"fp16", FORMAT_FP16, 1, false},
    {"fp8", FORMAT_E4M3, 1, false},       {"fp8 two-pass", FORMAT_E4M3, 2, false},
    {"plain bf16", FORMAT_BF16, 1, true}, {"plain fp32", FORMAT_FP32, 1, true},
};

static const double LEAST_SECONDS = 0.1; // of one measurement

// Everything that a case keeps on the device. Memory comes zeroed, so there is one document.
static void *lay_out(Arena *arena, Backend *backend, const Workload *workload,
                     AttentionBackward *op) {
    const AttentionShape *shape = &workload->attention;
    const Format kept = shape->format == FORMAT_E4M3 ? FORMAT_BF16 : shape->format;
    AttentionForward *forward = &op->forward;
    Tensor *tensors[] = {&forward->q, &forward->k, &forward->v, &forward->out,
                         &op->d_out,  &op->dq,     &op->dk,     &op->dv};
    for (int64_t i = 0; i < COUNT_OF(tensors); i++) {
        *tensors[i] = tensor_take(arena, kept, workload->tokens, workload->widest_row);
    }
    forward->shape = *shape;
    forward->starts = ARENA_TAKE(arena, int32_t, workload->tokens);
    forward->log_sums = ARENA_TAKE(arena, float, workload->tokens * shape->heads);
    return arena_take(arena, 1, backend->ops->scratch_bytes(backend, workload));
}

// Zeros would draw less power, and run at a higher clock. One block of noise is repeated.
static void fill(Backend *backend, const Tensor *tensor, uint64_t key) {
    static char noise[1 << 20];
    const size_t element_bytes = (size_t)format_bytes(tensor->format);
    for (size_t i = 0; i < sizeof noise / element_bytes; i++) {
        const float value = format_round(tensor->format, random_normal(key, i));
        const uint32_t code = format_encode(tensor->format, value);
        memcpy(noise + i * element_bytes, &code, element_bytes);
    }
    const size_t bytes = (size_t)(tensor->rows * tensor->stride) * element_bytes;
    for (size_t done = 0; done < bytes; done += sizeof noise) {
        const size_t count = bytes - done < sizeof noise ? bytes - done : sizeof noise;
        backend->ops->upload(backend, (char *)tensor->data + done, noise, count);
    }
}

// Doubles the repeats until they take long enough; the shorter rounds warm the device up.
static Status time_pass(Backend *backend, const AttentionBackward *op, bool backward,
                        double *seconds) {
    TRY(backend->ops->download(backend, NULL, NULL, 0));
    for (int repeats = 1;; repeats *= 2) {
        const double start = clock_seconds();
        for (int i = 0; i < repeats; i++) {
            if (backward) {
                backend->ops->attention_backward(backend, op);
            } else {
                backend->ops->attention_forward(backend, &op->forward);
            }
        }
        TRY(backend->ops->download(backend, NULL, NULL, 0));
        *seconds = (clock_seconds() - start) / repeats;
        if (repeats > 1 && *seconds * repeats >= LEAST_SECONDS) {
            return STATUS_OK;
        }
    }
}

static Status time_both_passes(Backend *backend, const char *name, const AttentionBackward *op) {
    const Tensor *operands[] = {&op->forward.q, &op->forward.k, &op->forward.v, &op->d_out};
    for (int64_t i = 0; i < COUNT_OF(operands); i++) {
        fill(backend, operands[i], (uint64_t)i);
    }
    double forward = 0;
    double backward = 0;
    TRY(time_pass(backend, op, false, &forward));
    TRY(time_pass(backend, op, true, &backward));
    printf("%s\t%ld\t%g\t%g\n", name, op->forward.shape.window, forward, backward);
    return STATUS_OK;
}

static Status time_case(Backend *backend, const char *name, AttentionShape shape) {
    const Workload workload = {
        .attention = shape,
        .tokens = shape.sequences * shape.length,
        .widest_row = shape.heads * shape.head_width,
        .backward = true,
    };
    AttentionBackward op = {0};
    Arena counter = {0};
    lay_out(&counter, backend, &workload, &op);
    void *memory = NULL;
    TRY(backend->ops->allocate(backend, counter.used, &memory));
    Arena arena = {.base = memory};
    void *scratch = lay_out(&arena, backend, &workload, &op);
    Status status = backend->ops->bind_scratch(backend, &workload, scratch);
    if (status == STATUS_OK) {
        status = time_both_passes(backend, name, &op);
    }
    arena_reset(&arena);
    backend->ops->release(backend, memory, counter.used);
    return status;
}

static bool make_ready(Backend *backend, const Arithmetic *arithmetic) {
    if (arithmetic->plain) {
        if (backend->ops->use_plain_attention == NULL) {
            return false;
        }
        backend->ops->use_plain_attention(backend);
    }
    PrecisionChoice choice = precision_choice(FORMAT_BF16, (int)arithmetic->format);
    Precision precision;
    return backend_resolve_precision(backend, &choice, &precision) == STATUS_OK;
}

// The three windows of a tscale model. The narrowest is the same kernel in every format.
static Status time_cases(Backend *backend, AttentionShape shape) {
    const int64_t windows[] = {shape.length, 64};
    for (int64_t i = 0; i < COUNT_OF(ARITHMETICS); i++) {
        shape.format = ARITHMETICS[i].format;
        shape.passes = ARITHMETICS[i].passes;
        for (int64_t w = 0; w < COUNT_OF(windows) && make_ready(backend, &ARITHMETICS[i]); w++) {
            shape.window = windows[w];
            TRY(time_case(backend, ARITHMETICS[i].name, shape));
        }
    }
    shape.format = FORMAT_BF16;
    shape.window = 1;
    return time_case(backend, "element-wise", shape);
}

static Status run(int argc, char **argv) {
    int64_t sizes[4] = {0};
    for (int i = 0; i < COUNT_OF(sizes) && argc == 6; i++) {
        sizes[i] = strtoll(argv[2 + i], NULL, 10);
    }
    if (sizes[0] < 1 || sizes[1] < 2 || sizes[2] < 1 || (sizes[3] != 64 && sizes[3] != 128)) {
        return BAD_INPUT("usage: bench_attention DEVICE SEQUENCES LENGTH HEADS 64|128");
    }
    const AttentionShape shape = {
        .sequences = sizes[0],
        .length = sizes[1],
        .heads = sizes[2],
        .kv_heads = sizes[2],
        .head_width = sizes[3],
        .null_slot = true,
        .scale = 1 / sqrtf((float)sizes[3]),
    };
    Backend *backend = NULL;
    TRY(device_open(&(DeviceChoice){.device = argv[1]}, &backend));
    puts(backend->description);
    const Status status = time_cases(backend, shape);
    backend_close(backend);
    return status;
}

int main(int argc, char **argv) {
    const Status status = run(argc, argv);
    if (status != STATUS_OK) {
        fprintf(stderr, "bench_attention: %s\n", error_message());
    }
    return (int)status;
}
