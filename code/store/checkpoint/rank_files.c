#include "store/checkpoint/rank_files.h"

#include "base/memory.h"
#include "store/safetensors.h"

#include <inttypes.h>

RankFileName rank_file_name(int64_t rank) {
    RankFileName name;
    snprintf(name.text, sizeof name.text, "rank-%05" PRId64 ".safetensors", rank);
    return name;
}

static Status open_file(const Checkpoint *checkpoint, const char *name, Safetensors **file) {
    char *path;
    TRY(path_join(checkpoint->folder, name, &path));
    const Status status = safetensors_open(path, file);
    free(path);
    return status;
}

static bool file_holds(const Safetensors *file, const char *name) {
    const StoredTensor *tensor;
    return safetensors_find(file, name, &tensor) == STATUS_OK;
}

Status checkpoint_rank_holds(const Checkpoint *checkpoint, int rank, const char *name,
                             bool *holds) {
    Safetensors *file;
    TRY(open_file(checkpoint, rank_file_name(rank).text, &file));
    *holds = file_holds(file, name);
    safetensors_close(file);
    return STATUS_OK;
}

// Loads those of the wanted tensors that a file has, and strikes them off.
static Status load_some(const Checkpoint *checkpoint, const char *name, Backend *backend,
                        NamedTensors *wanted) {
    Safetensors *file;
    TRY(open_file(checkpoint, name, &file));
    int64_t absent = 0;
    for (int64_t i = 0; i < wanted->count; i++) {
        const NamedTensor tensor = wanted->items[i];
        if (!file_holds(file, tensor.name)) {
            wanted->items[i] = wanted->items[absent];
            wanted->items[absent++] = tensor;
        }
    }
    safetensors_close(file);
    const NamedTensors present = {wanted->items + absent, wanted->count - absent};
    wanted->count = absent;
    return checkpoint_load(checkpoint, name, backend, present);
}

static Status load_all(const Checkpoint *checkpoint, int rank, Backend *backend,
                       NamedTensors wanted) {
    if (rank != NO_RANK) {
        TRY(load_some(checkpoint, rank_file_name(rank).text, backend, &wanted));
    }
    TRY(load_some(checkpoint, CHECKPOINT_OPTIMIZER, backend, &wanted));
    for (int64_t other = 0; other < checkpoint->state.rank_files && wanted.count > 0; other++) {
        TRY(load_some(checkpoint, rank_file_name(other).text, backend, &wanted));
    }
    return wanted.count == 0 ? STATUS_OK
                             : BAD_INPUT("no file of %s has the tensor %s", checkpoint->folder,
                                         wanted.items->name);
}

Status checkpoint_load_state(const Checkpoint *checkpoint, int rank, Backend *backend,
                             NamedTensors tensors) {
    if (checkpoint->state.rank_files == 0) {
        return checkpoint_load(checkpoint, CHECKPOINT_OPTIMIZER, backend, tensors);
    }
    NamedTensors wanted = {.count = tensors.count};
    TRY(ALLOCATE(&wanted.items, tensors.count));
    memcpy(wanted.items, tensors.items, (size_t)tensors.count * sizeof *wanted.items);
    const Status status = load_all(checkpoint, rank, backend, wanted);
    free(wanted.items);
    return status;
}
