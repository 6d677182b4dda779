#include "emulator/attention_backend.h"

#include "cpu/cpu.h"
#include "cuda/attention/attention.h"
#include "support/harness.h"

#include <stdlib.h>

static BackendOps tables[KERNELS_TENSOR_CORES + 1];

static CudaAttention new_device(const Backend *backend, const AttentionShape *shape,
                                bool backward) {
    const size_t bytes = cuda_attention_scratch_bytes(shape, backward);
    void *scratch = aligned_alloc(ARENA_ALIGNMENT, bytes);
    ck_assert_ptr_nonnull(scratch);
    return (CudaAttention){
        .scratch = memset(scratch, 0xff, bytes),
        .capability = 89,
        .plain = backend->ops == &tables[KERNELS_PLAIN],
    };
}

static void emulate_forward(Backend *backend, const AttentionForward *op) {
    const CudaAttention device = new_device(backend, &op->shape, false);
    cuda_attention_forward(&device, op);
    free(device.scratch);
}

static void emulate_backward(Backend *backend, const AttentionBackward *op) {
    const CudaAttention device = new_device(backend, &op->forward.shape, true);
    cuda_attention_backward(&device, op);
    free(device.scratch);
}

Backend *open_with_attention(AttentionKernels kernels) {
    Backend *backend = NULL;
    ASSERT_OK(cpu_open(cpu_instruction_set(0), 1, &backend));
    if (kernels != KERNELS_CPU) {
        ck_assert_int_eq(cuda_attention_prepare(), cudaSuccess);
        tables[kernels] = *backend->ops;
        tables[kernels].attention_forward = emulate_forward;
        tables[kernels].attention_backward = emulate_backward;
        backend->ops = &tables[kernels];
        backend->traits.has_short_fp8_sums =
            kernels == KERNELS_TENSOR_CORES; // the plain ones sum in fp32
    }
    return backend;
}
