#include "store/tensors.h"

#include "base/memory.h"
#include "base/size.h"
#include "store/safetensors.h"

enum { CHUNK_VALUES = 1 << 20 };

static bool all_finite(const void *values, Format format, int64_t count) {
    float peak = 0;
    if (format == FORMAT_FP32) {
        for (int64_t i = 0; i < count; i++) {
            peak = peak_with(peak, ((const float *)values)[i]);
        }
    } else {
        for (int64_t i = 0; i < count; i++) {
            peak = peak_with(peak, format_decode(FORMAT_BF16, ((const uint16_t *)values)[i]));
        }
    }
    return is_finite(peak);
}

// Checks a tensor, and appends it to `file` unless that is NULL.
static Status drain_tensor(Backend *backend, const NamedTensor *named, void *chunk,
                           AtomicFile *file) {
    const Tensor *tensor = &named->tensor;
    const int64_t total = tensor->rows * tensor->cols;
    const int64_t width = format_bytes(tensor->format);
    for (int64_t first = 0; first < total; first += CHUNK_VALUES) {
        const int64_t count = min_i64(CHUNK_VALUES, total - first);
        const size_t bytes = (size_t)(count * width);
        const void *place = (char *)tensor->data + first * width;
        if (backend != NULL) {
            TRY(backend->ops->download(backend, chunk, place, bytes));
        } else {
            memcpy(chunk, place, bytes);
        }
        if (!all_finite(chunk, tensor->format, count)) {
            return FAILED("%s holds values that are not finite", named->name);
        }
        if (file != NULL) {
            TRY(atomic_file_write(file, chunk, bytes));
        }
    }
    return STATUS_OK;
}

static Status drain(Backend *backend, NamedTensors tensors, AtomicFile *file) {
    float *chunk;
    TRY(ALLOCATE(&chunk, CHUNK_VALUES));
    Status status = STATUS_OK;
    for (int64_t i = 0; i < tensors.count && status == STATUS_OK; i++) {
        status = drain_tensor(backend, &tensors.items[i], chunk, file);
    }
    free(chunk);
    return status;
}

Status tensors_check_finite(Backend *backend, NamedTensors tensors) {
    return drain(backend, tensors, NULL);
}

static Status write_header(NamedTensors tensors, AtomicFile *file) {
    StoredTensor *entries;
    TRY(ALLOCATE(&entries, tensors.count));
    for (int64_t i = 0; i < tensors.count; i++) {
        const NamedTensor *named = &tensors.items[i];
        const Tensor *tensor = &named->tensor;
        entries[i] = (StoredTensor){
            .name = named->name,
            .format = tensor->format,
            .rank = named->is_vector ? 1 : 2,
            .shape = {named->is_vector ? tensor->cols : tensor->rows, tensor->cols},
        };
    }
    const Status status = safetensors_write_header(file, entries, tensors.count);
    free(entries);
    return status;
}

Status tensors_save(Backend *backend, NamedTensors tensors, const char *path) {
    AtomicFile file;
    TRY(atomic_file_open(path, &file));
    Status status = write_header(tensors, &file);
    if (status == STATUS_OK) {
        status = drain(backend, tensors, &file);
    }
    return atomic_file_close(&file, status);
}

// Each code takes the place of values that have already been read.
static void narrow_to_bf16(float *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const uint16_t code =
            (uint16_t)format_encode(FORMAT_BF16, format_round(FORMAT_BF16, values[i]));
        memcpy((char *)values + (size_t)i * sizeof code, &code, sizeof code);
    }
}

static Status fill_tensor(Backend *backend, const StoredTensor *stored, const Tensor *tensor,
                          float *chunk) {
    const int64_t width = format_bytes(tensor->format);
    for (int64_t first = 0; first < stored->count; first += CHUNK_VALUES) {
        const int64_t count = min_i64(CHUNK_VALUES, stored->count - first);
        stored_tensor_read(stored, first, count, chunk);
        if (!all_finite(chunk, FORMAT_FP32, count)) {
            return BAD_INPUT("tensor %s holds values that are not finite", stored->name);
        }
        if (tensor->format == FORMAT_BF16) {
            narrow_to_bf16(chunk, count);
        }
        void *place = (char *)tensor->data + first * width;
        if (backend != NULL) {
            backend->ops->upload(backend, place, chunk, (size_t)(count * width));
        } else {
            memcpy(place, chunk, (size_t)(count * width));
        }
    }
    return STATUS_OK;
}

static Status fill(Backend *backend, NamedTensors tensors, const Safetensors *file,
                   const char *path, float *chunk) {
    for (const NamedTensor *named = tensors.items; named < tensors.items + tensors.count; named++) {
        const StoredTensor *stored;
        TRY(safetensors_find_shaped(file, named->name, named->is_vector ? 0 : named->tensor.rows,
                                    named->tensor.cols, &stored));
        const Status status = fill_tensor(backend, stored, &named->tensor, chunk);
        if (status != STATUS_OK) {
            error_prefix("%s", path);
            return status;
        }
    }
    return STATUS_OK;
}

Status tensors_load(Backend *backend, NamedTensors tensors, const HeldFile *held) {
    Safetensors *file;
    TRY(safetensors_open_held(held, &file));
    float *chunk;
    Status status = ALLOCATE(&chunk, CHUNK_VALUES);
    if (status == STATUS_OK) {
        status = fill(backend, tensors, file, held->path, chunk);
    }
    free(chunk);
    safetensors_close(file);
    return status;
}
