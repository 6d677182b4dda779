// Times attention's passes on one device, in each format that it has. attention.py runs this.
//
//     bench_attention DEVICE SEQUENCES LENGTH HEADS HEAD_WIDTH
//
// Prints the device, then a line for each case: its name, its window, and the seconds of each pass.
// All are octet's own kernels but "library bf16", which is cuDNN where a run would use that.
#include "base/size.h"
#include "device/device.h"
#include "measure/kernel_timing.h"

#include <stdio.h>
#include <stdlib.h>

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

static Status time_case(Backend *backend, const char *name, AttentionShape shape) {
    KernelPasses passes;
    TRY(time_attention(backend, &shape, &passes));
    printf("%s\t%ld\t%g\t%g\n", name, shape.window, passes.forward.seconds,
           passes.backward.seconds);
    return STATUS_OK;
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

static Status time_with_libraries(const char *device, AttentionShape shape) {
    Backend *backend;
    TRY(device_open(&(DeviceChoice){.device = device}, &backend));
    puts(backend->description);
    shape.format = FORMAT_BF16;
    shape.passes = 1;
    shape.window = shape.length;
    const Status status = backend->ops->check_libraries != NULL
                              ? time_case(backend, "library bf16", shape)
                              : STATUS_OK;
    backend_close(backend);
    return status;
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
        .value_width = sizes[3],
        .null_slot = true,
        .scale = 1 / sqrtf((float)sizes[3]),
    };
    TRY(time_with_libraries(argv[1], shape));
    Backend *backend = NULL;
    TRY(device_open(&(DeviceChoice){.device = argv[1], .libraries = LIBRARIES_NONE}, &backend));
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
