#include "ops/noise.h"

#include "base/memory.h"
#include "base/random.h"
#include "base/size.h"

enum { NOISE_BYTES = 1 << 20 };

// Fills `bytes` of the back end's memory with one block of values about `size` in magnitude.
static void upload_noise(Backend *backend, char *block, char *memory, size_t bytes, Format format,
                         float size) {
    const size_t value_bytes = (size_t)format_bytes(format);
    const size_t block_bytes = size_min(bytes, NOISE_BYTES);
    for (size_t i = 0; i < block_bytes / value_bytes; i++) {
        const uint32_t code = format_from_float(format, size * random_normal(bytes, i));
        memcpy(block + i * value_bytes, &code, value_bytes);
    }
    for (size_t done = 0; done < bytes; done += block_bytes) {
        backend->ops->upload(backend, memory + done, block, size_min(bytes - done, block_bytes));
    }
}

Status tensor_fill_noise(Backend *backend, const Tensor *tensor) {
    char *block;
    TRY(ALLOCATE(&block, NOISE_BYTES));
    const size_t bytes = (size_t)(tensor->rows * tensor->stride * format_bytes(tensor->format));
    const float code_size = tensor->row_scales != NULL ? 32 : 1;
    upload_noise(backend, block, tensor->data, bytes, tensor->format, code_size);
    if (tensor->row_scales != NULL) {
        upload_noise(backend, block, (char *)tensor->row_scales,
                     (size_t)tensor->rows * sizeof(float), FORMAT_FP32, 1 / code_size);
    }
    free(block);
    return STATUS_OK;
}
