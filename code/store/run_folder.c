#include "store/run_folder.h"

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/size.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define STEP_PREFIX "step-"

enum { SPARED = 0 };                  // in the place of a step
enum { SMALL_FILES_BYTES = 1 << 18 }; // a checkpoint's state and headers

typedef struct {
    char text[48];
} StepName;

static StepName step_name(int64_t step, const char *suffix) {
    StepName name;
    snprintf(name.text, sizeof name.text, STEP_PREFIX "%08" PRId64 "%s", step, suffix);
    return name;
}

static Status step_path(const char *folder, int64_t step, const char *suffix, char **path) {
    return path_join(folder, step_name(step, suffix).text, path);
}

Status run_folder_checkpoint_path(const char *folder, int64_t step, char **path) {
    return step_path(folder, step, "", path);
}

static int newest_first(const void *a, const void *b) {
    const int64_t left = *(const int64_t *)a;
    const int64_t right = *(const int64_t *)b;
    return (left < right) - (left > right);
}

// Only names exactly as step_name writes them count: a user's step-00000600-copy is not ours.
static Status add_if_step(const char *name, const char *suffix, Steps *steps) {
    const bool prefixed = strncmp(name, STEP_PREFIX, strlen(STEP_PREFIX)) == 0;
    const int64_t step = prefixed ? strtoll(name + strlen(STEP_PREFIX), NULL, 10) : 0;
    if (step > 0 && strcmp(name, step_name(step, suffix).text) == 0) {
        TRY(RESERVE(&steps->items, &steps->capacity, steps->count + 1));
        steps->items[steps->count++] = step;
    }
    return STATUS_OK;
}

// The caller frees the items even if this fails.
static Status list_steps(const char *folder, const char *suffix, Steps *steps) {
    *steps = (Steps){0};
    DIR *listing = opendir(folder);
    if (listing == NULL) {
        return errno == ENOENT ? STATUS_OK : path_unreadable(folder);
    }
    Status status = STATUS_OK;
    for (struct dirent *entry; status == STATUS_OK && (entry = readdir(listing)) != NULL;) {
        status = add_if_step(entry->d_name, suffix, steps);
    }
    closedir(listing);
    if (steps->count > 1) {
        qsort(steps->items, (size_t)steps->count, sizeof *steps->items, newest_first);
    }
    return status;
}

Status run_folder_steps(const char *folder, Steps *steps) {
    return list_steps(folder, "", steps);
}

Status run_folder_last_step(const char *folder, int64_t *step) {
    Steps steps;
    const Status status = run_folder_steps(folder, &steps);
    *step = steps.count > 0 ? steps.items[0] : 0;
    free(steps.items);
    return status;
}

static Status open_step(const char *folder, int64_t step, CheckpointNeed need,
                        Checkpoint *checkpoint) {
    char *path;
    *checkpoint = (Checkpoint){0};
    TRY(step_path(folder, step, "", &path));
    const Status status = checkpoint_open(path, need, checkpoint);
    free(path);
    return status;
}

Status run_folder_open_newest(const char *folder, CheckpointNeed need, Checkpoint *checkpoint) {
    *checkpoint = (Checkpoint){0};
    Steps steps;
    Status status = run_folder_steps(folder, &steps);
    if (status == STATUS_OK && steps.count == 0) {
        status = BAD_INPUT("%s holds no checkpoint", folder);
    } else if (status == STATUS_OK) {
        status = open_step(folder, steps.items[0], need, checkpoint);
    }
    for (int64_t i = 1; i < steps.count && status == STATUS_BAD_INPUT && !checkpoint->too_new;
         i++) {
        log_line("warning: %s; trying step %" PRId64, error_message(), steps.items[i]);
        checkpoint_close(checkpoint);
        status = open_step(folder, steps.items[i], need, checkpoint);
    }
    free(steps.items);
    return status;
}

Status run_folder_lock(const char *folder, int *lock) {
    // A folder that cannot be made is the setting's fault.
    if (folder_make(folder) != STATUS_OK) {
        return STATUS_BAD_INPUT;
    }
    *lock = access(folder, W_OK) == 0 ? open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (*lock < 0) {
        return BAD_INPUT("cannot write in %s: %s", folder, strerror(errno));
    }
    // Any other failure is a file system without locks, which is no reason to refuse to train.
    if (flock(*lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        close(*lock);
        *lock = -1;
        return BAD_INPUT("another octet is training in %s; stop it, or choose another run.dir",
                         folder);
    }
    return STATUS_OK;
}

Status run_folder_check_space(const char *folder, size_t tensor_bytes) {
    const size_t checkpoint_bytes = size_add(tensor_bytes, SMALL_FILES_BYTES);
    // Some file systems report no size at all.
    struct statvfs disk;
    if (statvfs(folder, &disk) != 0 || disk.f_blocks == 0) {
        return STATUS_OK;
    }
    const size_t free_bytes = size_mul(disk.f_bavail, disk.f_frsize);
    if (free_bytes < checkpoint_bytes) {
        return FAILED("a checkpoint takes %s, and the disk of %s has %s free",
                      readable_bytes(checkpoint_bytes).text, folder,
                      readable_bytes(free_bytes).text);
    }
    return STATUS_OK;
}

static Status remove_partial(const char *folder, int64_t step) {
    char *path;
    TRY(step_path(folder, step, ".partial", &path));
    const Status status = path_remove(path);
    free(path);
    return status;
}

// The same step may be set aside more than once.
static Status unused_step_path(const char *folder, int64_t step, char **path) {
    TRY(step_path(folder, step, "", path));
    for (int copy = 2; path_exists(*path); copy++) {
        char suffix[16];
        snprintf(suffix, sizeof suffix, "-%d", copy);
        free(*path);
        *path = NULL;
        TRY(step_path(folder, step, suffix, path));
    }
    return STATUS_OK;
}

static Status move_step(const char *folder, int64_t step, const char *to) {
    char *from;
    TRY(step_path(folder, step, "", &from));
    const Status status = path_publish(from, to);
    free(from);
    return status;
}

static Status set_aside(const char *folder, int64_t step) {
    char *aside;
    TRY(path_join(folder, "set-aside", &aside));
    char *path = NULL;
    Status status = folder_make(aside);
    if (status == STATUS_OK) {
        status = unused_step_path(aside, step, &path);
    }
    if (status == STATUS_OK) {
        log_line("moving the later checkpoint of step %" PRId64 " to %s", step, path);
        status = move_step(folder, step, path);
    }
    free(path);
    free(aside);
    return status;
}

// Calls `action` on each step above `floor` whose folder has this suffix.
static Status for_each_step(const char *folder, const char *suffix, int64_t floor,
                            Status (*action)(const char *folder, int64_t step)) {
    Steps steps;
    Status status = list_steps(folder, suffix, &steps);
    for (int64_t i = 0; i < steps.count && status == STATUS_OK && steps.items[i] > floor; i++) {
        status = action(folder, steps.items[i]);
    }
    free(steps.items);
    return status;
}

Status run_folder_rewind(const char *folder, int64_t step) {
    TRY(for_each_step(folder, ".partial", 0, remove_partial));
    return for_each_step(folder, "", step, set_aside);
}

// Strikes from `steps` the one with the best val_loss, and any whose val_loss cannot be read, since
// it may be the best.
static Status spare_best(const char *folder, Steps steps) {
    int64_t *best = NULL;
    double lowest = INFINITY;
    for (int64_t *step = steps.items; step < steps.items + steps.count; step++) {
        Checkpoint checkpoint;
        const Status status = open_step(folder, *step, NEED_STATE, &checkpoint);
        const double val_loss = checkpoint.state.val_loss;
        checkpoint_close(&checkpoint);
        if (status == STATUS_FAILED) {
            return status;
        }
        if (status != STATUS_OK) {
            log_line("warning: %s; that checkpoint is not pruned", error_message());
            *step = SPARED;
        } else if (val_loss < lowest) {
            lowest = val_loss;
            best = step;
        }
    }
    if (best != NULL) {
        *best = SPARED;
    }
    return STATUS_OK;
}

// Renames first, so that a kill leaves no half of a checkpoint under a good name.
static Status remove_step(const char *folder, int64_t step) {
    char *path;
    TRY(step_path(folder, step, ".partial", &path));
    const Status status = move_step(folder, step, path);
    free(path);
    return status == STATUS_OK ? remove_partial(folder, step) : status;
}

Status run_folder_prune(const char *folder, int64_t keep) {
    Steps steps;
    Status status = run_folder_steps(folder, &steps);
    if (status == STATUS_OK && steps.count > keep) {
        status = spare_best(folder, steps);
    }
    for (int64_t i = 0; i < steps.count && status == STATUS_OK; i++) {
        if (i >= keep && steps.items[i] != SPARED) {
            status = remove_step(folder, steps.items[i]);
        }
    }
    free(steps.items);
    return status;
}
