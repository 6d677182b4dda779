#include "store/safetensors.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/size.h"

#include <inttypes.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

enum { LENGTH_BYTES = sizeof(uint64_t) };

static const char *const DTYPES[] = {
    [FORMAT_FP32] = "F32",     [FORMAT_BF16] = "BF16",    [FORMAT_FP16] = "F16",
    [FORMAT_E4M3] = "F8_E4M3", [FORMAT_E5M2] = "F8_E5M2", [FORMAT_INT8] = "I8",
    [FORMAT_INT32] = "I32",
};

struct Safetensors {
    char *path;
    MappedFile mapped;
    json_t *header;        // owns the names
    StoredTensor *tensors; // sorted by name
    int64_t count;
};

static Status read_format(const char *dtype, StoredTensor *tensor) {
    for (int format = 0; format < COUNT_OF(DTYPES); format++) {
        if (strcmp(dtype, DTYPES[format]) == 0) {
            tensor->format = (Format)format;
            return STATUS_OK;
        }
    }
    return BAD_INPUT("the type %s is not supported; convert it to F32, BF16 or F16", dtype);
}

static Status read_shape(const json_t *shape, StoredTensor *tensor) {
    if (!json_is_array(shape) || json_array_size(shape) > SAFETENSORS_MOST_RANK) {
        return BAD_INPUT("its shape is not a list of at most %d sizes", SAFETENSORS_MOST_RANK);
    }
    tensor->rank = (int)json_array_size(shape);
    tensor->count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        const json_t *size = json_array_get(shape, (size_t)axis);
        tensor->shape[axis] = json_is_integer(size) ? json_integer_value(size) : -1;
        if (tensor->shape[axis] < 0 ||
            __builtin_mul_overflow(tensor->count, tensor->shape[axis], &tensor->count)) {
            return BAD_INPUT("its shape is impossible");
        }
    }
    return STATUS_OK;
}

static size_t tensor_bytes(const StoredTensor *tensor) {
    size_t bytes = (size_t)format_bytes(tensor->format);
    for (int axis = 0; axis < tensor->rank; axis++) {
        bytes = size_mul(bytes, (size_t)tensor->shape[axis]);
    }
    return bytes;
}

// `body` is the part of the file after the header.
static Status read_entry(json_t *entry, MappedFile body, StoredTensor *tensor) {
    const char *dtype = json_text_at(entry, "dtype");
    json_t *shape = json_object_get(entry, "shape");
    const json_t *offsets = json_object_get(entry, "data_offsets");
    if (dtype == NULL || shape == NULL || json_array_size(offsets) != 2 ||
        !json_is_integer(json_array_get(offsets, 0)) ||
        !json_is_integer(json_array_get(offsets, 1))) {
        return BAD_INPUT("it lacks a dtype, a shape or two data_offsets");
    }
    const json_int_t begin = json_integer_value(json_array_get(offsets, 0));
    const json_int_t end = json_integer_value(json_array_get(offsets, 1));
    TRY(read_format(dtype, tensor));
    TRY(read_shape(shape, tensor));
    if (begin < 0 || end < begin || (size_t)(end - begin) != tensor_bytes(tensor)) {
        return BAD_INPUT("its data_offsets do not match its shape");
    }
    if ((size_t)end > body.size) {
        return BAD_INPUT("it lies past the end of the file, which is cut short");
    }
    tensor->data = body.bytes + begin;
    return STATUS_OK;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const StoredTensor *)a)->name, ((const StoredTensor *)b)->name);
}

static Status read_entries(Safetensors *file, MappedFile body) {
    json_object_del(file->header, "__metadata__");
    if (json_object_size(file->header) > SAFETENSORS_MOST_TENSORS) {
        return BAD_INPUT("it has more than %d tensors", SAFETENSORS_MOST_TENSORS);
    }
    TRY(ALLOCATE(&file->tensors, (int64_t)json_object_size(file->header)));
    const char *name;
    json_t *entry;
    json_object_foreach(file->header, name, entry) {
        StoredTensor *tensor = &file->tensors[file->count++];
        tensor->name = name;
        const Status status = read_entry(entry, body, tensor);
        if (status != STATUS_OK) {
            error_prefix("tensor %s", name);
            return status;
        }
    }
    qsort(file->tensors, (size_t)file->count, sizeof *file->tensors, by_name);
    return STATUS_OK;
}

static Status read_header(Safetensors *file) {
    const MappedFile mapped = file->mapped;
    uint64_t length = UINT64_MAX;
    if (mapped.size >= LENGTH_BYTES) {
        memcpy(&length, mapped.bytes, LENGTH_BYTES);
    }
    if (mapped.size < LENGTH_BYTES || length > mapped.size - LENGTH_BYTES) {
        return BAD_INPUT("it is cut short, or is not a safetensors file");
    }
    if (length > SAFETENSORS_MOST_HEADER_BYTES) {
        return BAD_INPUT("its header is over the limit of %d MiB",
                         SAFETENSORS_MOST_HEADER_BYTES >> 20);
    }
    TRY(json_parse_object(mapped.bytes + LENGTH_BYTES, length, "its header", &file->header));
    const size_t start = LENGTH_BYTES + length;
    return read_entries(file, (MappedFile){mapped.bytes + start, mapped.size - start});
}

static Status open_file(const HeldFile *held, Safetensors *file) {
    TRY(text_format(&file->path, "%s", held->path));
    TRY(held_file_map(held, &file->mapped));
    const Status status = read_header(file);
    if (status != STATUS_OK) {
        error_prefix("%s", held->path);
    }
    return status;
}

Status safetensors_open_held(const HeldFile *held, Safetensors **file) {
    TRY(ALLOCATE(file, 1));
    const Status status = open_file(held, *file);
    if (status != STATUS_OK) {
        safetensors_close(*file);
        *file = NULL;
    }
    return status;
}

Status safetensors_open(const char *path, Safetensors **file) {
    *file = NULL;
    HeldFile held;
    TRY(held_file_open("", path, &held));
    const Status status = safetensors_open_held(&held, file);
    held_file_close(&held);
    return status;
}

void safetensors_close(Safetensors *file) {
    if (file != NULL) {
        free(file->tensors);
        json_decref(file->header);
        file_unmap(&file->mapped);
        free(file->path);
        free(file);
    }
}

Status safetensors_find(const Safetensors *file, const char *name, const StoredTensor **tensor) {
    const StoredTensor wanted = {.name = name};
    *tensor = bsearch(&wanted, file->tensors, (size_t)file->count, sizeof wanted, by_name);
    return *tensor != NULL ? STATUS_OK : BAD_INPUT("%s has no tensor %s", file->path, name);
}

Status safetensors_find_shaped(const Safetensors *file, const char *name, int64_t rows,
                               int64_t cols, const StoredTensor **tensor) {
    TRY(safetensors_find(file, name, tensor));
    const int64_t *shape = (*tensor)->shape;
    if (rows == 0 && ((*tensor)->rank != 1 || shape[0] != cols)) {
        return BAD_INPUT("%s: tensor %s does not have the shape [%" PRId64 "]", file->path, name,
                         cols);
    }
    if (rows != 0 && ((*tensor)->rank != 2 || shape[0] != rows || shape[1] != cols)) {
        return BAD_INPUT("%s: tensor %s does not have the shape [%" PRId64 ", %" PRId64 "]",
                         file->path, name, rows, cols);
    }
    return STATUS_OK;
}

static inline void decode_values(Format format, const char *bytes, int64_t count, float *values) {
    const size_t width = (size_t)format_bytes(format);
    for (int64_t i = 0; i < count; i++) {
        uint16_t half = 0;
        uint32_t word = 0;
        memcpy(width <= sizeof half ? (void *)&half : &word, bytes + (size_t)i * width, width);
        values[i] = format_decode(format, half | word);
    }
}

void stored_tensor_read(const StoredTensor *tensor, int64_t first, int64_t count, float *values) {
    const size_t width = (size_t)format_bytes(tensor->format);
    const char *bytes = (const char *)tensor->data + (size_t)first * width;
    if (tensor->format == FORMAT_FP32) {
        memcpy(values, bytes, (size_t)count * width);
        return;
    }
    if (tensor->format == FORMAT_BF16) { // as most models are; with a constant the loop vectorises
        decode_values(FORMAT_BF16, bytes, count, values);
    } else {
        decode_values(tensor->format, bytes, count, values);
    }
}

static json_t *describe(const StoredTensor *tensor, size_t begin) {
    json_t *shape = json_array();
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (json_array_append_new(shape, json_integer(tensor->shape[axis])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{s:s, s:o, s:[II]}", "dtype", DTYPES[tensor->format], "shape", shape,
                     "data_offsets", (json_int_t)begin,
                     (json_int_t)begin + (json_int_t)tensor_bytes(tensor));
}

// Spaces pad the header, so that the tensors start aligned.
static Status write_padded(AtomicFile *file, const char *text) {
    static const char SPACES[] = "        ";
    const size_t size = strlen(text) - 1; // without the newline
    const uint64_t length = (uint64_t)round_up((int64_t)size, LENGTH_BYTES);
    TRY(atomic_file_write(file, &length, sizeof length));
    TRY(atomic_file_write(file, text, size));
    return atomic_file_write(file, SPACES, length - size);
}

Status safetensors_write_header(AtomicFile *file, const StoredTensor *tensors, int64_t count) {
    json_t *header = json_object();
    // transformers refuses a file without this.
    Status status = json_put(header, "__metadata__", json_pack("{s:s}", "format", "pt"));
    size_t begin = 0;
    for (int64_t i = 0; i < count && status == STATUS_OK; i++) {
        status = json_put(header, tensors[i].name, describe(&tensors[i], begin));
        begin += tensor_bytes(&tensors[i]);
    }
    char *text = NULL;
    if (status == STATUS_OK) {
        status = json_line(header, JSON_COMPACT, &text);
    }
    if (status == STATUS_OK) {
        status = write_padded(file, text);
    }
    free(text);
    json_decref(header);
    return status;
}
