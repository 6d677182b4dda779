#include "store/checkpoint/run_folder.h"

#include "base/log.h"
#include "base/memory.h"
#include "store/checkpoint/own_files.h"

#include <inttypes.h>

Status run_folder_checkpoint_path(const char *folder, int64_t step, char **path) {
    return path_join(folder, step_name(step, "").text, path);
}

static bool best_is_displaced(const char *folder) {
    return !folder_holds(folder, RUN_BEST) &&
           folder_holds(folder, RUN_OLD_BEST "/" CHECKPOINT_STATE);
}

Status run_folder_best_path(const char *folder, char **path) {
    return path_join(folder, best_is_displaced(folder) ? RUN_OLD_BEST : RUN_BEST, path);
}

static int newest_first(const void *a, const void *b) {
    const int64_t left = *(const int64_t *)a;
    const int64_t right = *(const int64_t *)b;
    return (left < right) - (left > right);
}

static Status add_if_step(const char *path, void *context) {
    Steps *steps = context;
    const int64_t step = step_of_name(basename(path), "");
    if (step > 0) {
        TRY(RESERVE(&steps->items, &steps->capacity, steps->count + 1));
        steps->items[steps->count++] = step;
    }
    return STATUS_OK;
}

Status run_folder_steps(const char *folder, Steps *steps) {
    *steps = (Steps){0};
    TRY(folder_visit(folder, add_if_step, steps));
    if (steps->count > 1) {
        qsort(steps->items, (size_t)steps->count, sizeof *steps->items, newest_first);
    }
    return STATUS_OK;
}

Status run_folder_last_step(const char *folder, int64_t *step) {
    Steps steps;
    const Status status = run_folder_steps(folder, &steps);
    *step = steps.count > 0 ? steps.items[0] : 0;
    free(steps.items);
    return status;
}

Status run_folder_open_step(const char *folder, int64_t step, CheckpointNeed need,
                            Checkpoint *checkpoint) {
    char *path;
    *checkpoint = (Checkpoint){0};
    TRY(run_folder_checkpoint_path(folder, step, &path));
    const Status status = checkpoint_open(path, need, checkpoint);
    free(path);
    return status;
}

// One that has been pruned since it was listed was not damaged, and those before it are gone too.
static bool is_damaged(const Checkpoint *checkpoint, Status status) {
    return status == STATUS_BAD_INPUT && !checkpoint->too_new && path_is_taken(checkpoint->folder);
}

Status run_folder_open_newest(const char *folder, CheckpointNeed need, Checkpoint *checkpoint) {
    *checkpoint = (Checkpoint){0};
    Steps steps;
    Status status = run_folder_steps(folder, &steps);
    if (status == STATUS_OK && steps.count == 0) {
        status = BAD_INPUT("%s holds no checkpoint", folder);
    } else if (status == STATUS_OK) {
        status = run_folder_open_step(folder, steps.items[0], need, checkpoint);
        for (int64_t i = 1; i < steps.count && is_damaged(checkpoint, status); i++) {
            log_line("warning: %s; trying step %" PRId64, error_message(), steps.items[i]);
            checkpoint_close(checkpoint);
            status = run_folder_open_step(folder, steps.items[i], need, checkpoint);
        }
    }
    free(steps.items);
    return status;
}

Status run_folder_lowest_step(const char *folder, int64_t last, int64_t *step) {
    Steps steps;
    Status status = run_folder_steps(folder, &steps);
    double lowest = INFINITY;
    *step = 0;
    for (int64_t i = 0; i < steps.count && status == STATUS_OK; i++) {
        Checkpoint checkpoint;
        const Status opened = run_folder_open_step(folder, steps.items[i], NEED_STATE, &checkpoint);
        if (opened == STATUS_OK && steps.items[i] <= last && checkpoint.state.val_loss < lowest) {
            lowest = checkpoint.state.val_loss;
            *step = steps.items[i];
        }
        checkpoint_close(&checkpoint);
        status = opened == STATUS_FAILED ? opened : STATUS_OK;
    }
    free(steps.items);
    return status;
}

// A run of 0.2.1 has its best weights only in a checkpoint.
Status run_folder_open_best(const char *folder, CheckpointNeed need, Checkpoint *checkpoint) {
    *checkpoint = (Checkpoint){0};
    char *path;
    TRY(run_folder_best_path(folder, &path));
    const bool is_there = path_exists(path);
    const Status status = is_there ? checkpoint_open(path, need, checkpoint) : STATUS_OK;
    free(path);
    if (is_there) {
        return status;
    }
    int64_t step;
    TRY(run_folder_lowest_step(folder, INT64_MAX, &step));
    if (step == 0) {
        return BAD_INPUT("%s has no best weights, since none that it saved were validated; name %s "
                         "itself for its newest",
                         folder, folder);
    }
    return run_folder_open_step(folder, step, need, checkpoint);
}

// The same name may be set aside more than once.
static Status unused_path(const char *folder, const char *name, char **path) {
    TRY(path_join(folder, name, path));
    for (int copy = 2; path_is_taken(*path); copy++) {
        free(*path);
        *path = NULL;
        TRY(text_format(path, "%s/%s-%d", folder, name, copy));
    }
    return STATUS_OK;
}

static Status copy_file(const char *from, const char *to) {
    MappedFile file;
    TRY(file_map(from, &file));
    const Status status = file_write(to, file.bytes, file.size);
    file_unmap(&file);
    return status;
}

static Status move(const char *from, const char *to) {
    log_line("moving %s to %s", from, to);
    return path_publish(from, to);
}

static Status set_aside(const char *folder, const char *name,
                        Status (*transfer)(const char *from, const char *to)) {
    char *aside;
    TRY(path_join(folder, RUN_SET_ASIDE, &aside));
    char *from = NULL;
    char *to = NULL;
    Status status = folder_make(aside);
    if (status == STATUS_OK) {
        status = path_join(folder, name, &from);
    }
    if (status == STATUS_OK) {
        status = unused_path(aside, name, &to);
    }
    if (status == STATUS_OK) {
        status = transfer(from, to);
    }
    free(to);
    free(from);
    free(aside);
    return status;
}

typedef struct {
    char *best, *staged, *old;
} BestPlaces;

// Whatever a user put among the earlier weights moves in with the later.
static Status tidy_best(const BestPlaces *places) {
    TRY(checkpoint_files_remove(places->staged, places->best));
    return checkpoint_files_remove(places->old, places->best);
}

static Status replace_best(const char *folder, const BestPlaces *places,
                           const CheckpointContents *contents) {
    if (best_is_displaced(folder)) {
        TRY(path_publish(places->old, places->best));
    }
    if (contents != NULL) {
        TRY(checkpoint_write(places->staged, contents));
        TRY(path_replace(places->staged, places->old, places->best));
        TRY(folder_sync(folder));
    }
    return tidy_best(places);
}

// Without `contents`, only clears up after a replacement that was cut short.
Status run_folder_save_best(const char *folder, const CheckpointContents *contents) {
    BestPlaces places = {0};
    Status status = path_join(folder, RUN_BEST, &places.best);
    if (status == STATUS_OK) {
        status = path_join(folder, RUN_BEST PARTIAL_SUFFIX, &places.staged);
    }
    if (status == STATUS_OK) {
        status = path_join(folder, RUN_OLD_BEST, &places.old);
    }
    if (status == STATUS_OK) {
        status = replace_best(folder, &places, contents);
    }
    free(places.best);
    free(places.staged);
    free(places.old);
    return status;
}

static Status remove_if_partial(const char *path, void *context) {
    (void)context;
    return step_of_name(basename(path), PARTIAL_SUFFIX) > 0 ? checkpoint_files_remove(path, NULL)
                                                            : STATUS_OK;
}

static Status set_later_aside(const char *folder, Steps steps, int64_t step, bool with_best) {
    const bool has_later = with_best || (steps.count > 0 && steps.items[0] > step);
    if (has_later && folder_holds(folder, METRICS_FILE)) {
        TRY(set_aside(folder, METRICS_FILE, copy_file));
    }
    TRY(with_best ? set_aside(folder, RUN_BEST, move) : STATUS_OK);
    for (int64_t i = 0; i < steps.count && steps.items[i] > step; i++) {
        TRY(set_aside(folder, step_name(steps.items[i], "").text, move));
    }
    return STATUS_OK;
}

Status run_folder_rewind(const char *folder, int64_t step, bool with_best) {
    TRY(folder_visit(folder, remove_if_partial, NULL));
    TRY(run_folder_save_best(folder, NULL));
    Steps steps;
    Status status = run_folder_steps(folder, &steps);
    if (status == STATUS_OK) {
        status = set_later_aside(folder, steps, step, with_best);
    }
    free(steps.items);
    return status;
}
