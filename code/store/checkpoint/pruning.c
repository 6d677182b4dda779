#include "store/checkpoint/pruning.h"

#include "base/log.h"
#include "base/memory.h"
#include "store/checkpoint/own_files.h"
#include "store/checkpoint/run_folder.h"

// If it may not go, the error message says why.
static Status may_go(const char *path, bool *may, size_t *bytes) {
    CheckpointFiles files = {0};
    Checkpoint checkpoint;
    Status status = checkpoint_open(path, NEED_STATE, &checkpoint);
    checkpoint_close(&checkpoint);
    if (status == STATUS_OK) {
        status = checkpoint_files_survey(path, &files);
    }
    if (files.has_others) {
        error_set("%s holds what octet did not put there", path);
    }
    *may = status == STATUS_OK && !files.has_others;
    *bytes = *may ? files.bytes : 0;
    return status == STATUS_FAILED ? status : STATUS_OK;
}

// Renames first, so that a kill leaves no half of a checkpoint under a good name.
static Status remove_checkpoint(const char *path) {
    char *partial;
    TRY(text_format(&partial, "%s" PARTIAL_SUFFIX, path));
    Status status = path_publish(path, partial);
    if (status == STATUS_OK) {
        status = checkpoint_files_remove(partial, NULL);
    }
    free(partial);
    return status;
}

static Status prune_step(const char *folder, int64_t step, bool *pruned) {
    char *path;
    TRY(run_folder_checkpoint_path(folder, step, &path));
    Status status = may_go(path, pruned, &(size_t){0});
    if (*pruned) {
        status = remove_checkpoint(path);
    } else if (status == STATUS_OK) {
        log_line("warning: %s; that checkpoint is not pruned", error_message());
    }
    free(path);
    return status;
}

Status prune_to_count(const char *folder, int64_t keep, int64_t needed) {
    Steps steps;
    int64_t lowest = 0;
    Status status = run_folder_steps(folder, &steps);
    if (status == STATUS_OK && steps.count > keep) {
        status = run_folder_lowest_step(folder, INT64_MAX, &lowest);
    }
    for (int64_t i = keep; i < steps.count && status == STATUS_OK; i++) {
        if (steps.items[i] != lowest && steps.items[i] != needed) {
            status = prune_step(folder, steps.items[i], &(bool){false});
        }
    }
    free(steps.items);
    return status;
}

static Status prune_oldest(const char *folder, Steps steps, int64_t needed, bool lowest_too,
                           bool *pruned) {
    int64_t lowest;
    TRY(run_folder_lowest_step(folder, INT64_MAX, &lowest));
    for (int64_t i = steps.count - 1; i > 0 && !*pruned; i--) {
        if (steps.items[i] != lowest && steps.items[i] != needed) {
            TRY(prune_step(folder, steps.items[i], pruned));
        }
    }
    const bool is_spare = lowest > 0 && lowest != needed && lowest != steps.items[0];
    return !*pruned && lowest_too && is_spare ? prune_step(folder, lowest, pruned) : STATUS_OK;
}

Status prune_one(const char *folder, int64_t needed, bool lowest_too, bool *pruned) {
    *pruned = false;
    Steps steps;
    Status status = run_folder_steps(folder, &steps);
    if (status == STATUS_OK && steps.count > 1) {
        status = prune_oldest(folder, steps, needed, lowest_too, pruned);
    }
    free(steps.items);
    return status;
}

typedef struct {
    int64_t step;
    PrunableBytes *bytes;
} Inventory;

static Status count_entry(const char *path, void *context) {
    const Inventory *inventory = context;
    const char *name = basename(path);
    const int64_t step = step_of_name(name, "");
    const bool is_best = strcmp(name, RUN_BEST) == 0;
    CheckpointFiles files;
    if (step > 0 && step <= inventory->step) {
        TRY(may_go(path, &(bool){false}, &files.bytes));
        *(step < inventory->step ? &inventory->bytes->older : &inventory->bytes->newest) +=
            files.bytes;
    } else if (is_best || step_of_name(name, PARTIAL_SUFFIX) > 0 ||
               strcmp(name, RUN_BEST PARTIAL_SUFFIX) == 0) {
        TRY(checkpoint_files_survey(path, &files));
        *(is_best ? &inventory->bytes->best : &inventory->bytes->at_once) += files.bytes;
    }
    return STATUS_OK;
}

Status prunable_bytes(const char *folder, int64_t step, PrunableBytes *bytes) {
    *bytes = (PrunableBytes){0};
    return folder_visit(folder, count_entry, &(Inventory){step, bytes});
}
