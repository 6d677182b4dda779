// The input is a header and the tensors' bytes. It is tried as it is too, to reach the length that
// starts a file. Every tensor of an accepted file is read to its end.

#include "base/memory.h"
#include "fuzz/fuzz.h"
#include "store/safetensors.h"

#include <jansson.h>

static const char PATH[] = "model.safetensors";

static void read_tensor(const Safetensors *file, const char *name, size_t body_bytes) {
    const StoredTensor *tensor;
    if (!accepted(safetensors_find(file, name, &tensor))) {
        REQUIRE(strcmp(name, "__metadata__") == 0);
        return;
    }
    REQUIRE(tensor->count >= 0 &&
            (size_t)tensor->count <= body_bytes / (size_t)format_bytes(tensor->format));
    float *values;
    REQUIRE(ALLOCATE(&values, tensor->count) == STATUS_OK);
    accepted(stored_tensor_read(tensor, 0, tensor->count, values));
    free(values);
    accepted(safetensors_find_shaped(file, name, 0, 2, &tensor));
    accepted(safetensors_find_shaped(file, name, 2, 2, &tensor));
}

void fuzz(Text input) {
    Safetensors *file;
    put_file(PATH, &input, 1);
    accepted(safetensors_open(PATH, &file));
    safetensors_close(file);

    const Text header = take_part(&input);
    const uint64_t length = header.size;
    put_file(PATH, (Text[]){{(const char *)&length, sizeof length}, header, input}, 3);
    if (accepted(safetensors_open(PATH, &file))) {
        json_t *entries = json_loadb(header.bytes, header.size, 0, NULL);
        const char *name;
        json_t *entry;
        json_object_foreach(entries, name, entry) {
            read_tensor(file, name, input.size);
        }
        json_decref(entries);
        safetensors_close(file);
    }
}
