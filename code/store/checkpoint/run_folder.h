// What a run saves in its folder: the checkpoints step-00000600 and so on, and its best weights.
#pragma once

#include "base/run_files.h"
#include "store/checkpoint/checkpoint.h"

// The caller frees the paths.
Status run_folder_checkpoint_path(const char *folder, int64_t step, char **path);
Status run_folder_best_path(const char *folder, char **path); // where a kill may have left it, too

typedef struct {
    int64_t *items; // newest first
    int64_t count, capacity;
} Steps;

// The steps that have a checkpoint, good or not. The caller frees the items even if this fails.
Status run_folder_steps(const char *folder, Steps *steps);

// The step of the newest checkpoint, good or not; 0 if there is none, or no folder.
Status run_folder_last_step(const char *folder, int64_t *step);

// Close `checkpoint` even if these fail. The second opens the newest one that is whole, and reports
// those that are not.
Status run_folder_open_step(const char *folder, int64_t step, CheckpointNeed need,
                            Checkpoint *checkpoint);
Status run_folder_open_newest(const char *folder, CheckpointNeed need, Checkpoint *checkpoint);

// Opens RUN/best, or without one the checkpoint with the lowest val_loss.
Status run_folder_open_best(const char *folder, CheckpointNeed need, Checkpoint *checkpoint);

// Of the checkpoints up to step `last`, the one with the lowest val_loss; 0 if none has one.
Status run_folder_lowest_step(const char *folder, int64_t last, int64_t *step);

// Prepares to go on from `step`: removes what an unfinished save left, and moves later checkpoints
// into set-aside/, with a copy of the metrics that tell of them. So too the best, if `with_best`.
Status run_folder_rewind(const char *folder, int64_t step, bool with_best);

// Saves weights alone in the place of the run's best.
Status run_folder_save_best(const char *folder, const CheckpointContents *contents);
