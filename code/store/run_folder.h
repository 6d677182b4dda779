// The checkpoints of a run: the folders step-00000600 and so on, inside its own.
#pragma once

#include "store/checkpoint.h"

// The caller frees the path.
Status run_folder_checkpoint_path(const char *folder, int64_t step, char **path);

typedef struct {
    int64_t *items; // newest first
    int64_t count, capacity;
} Steps;

// The steps that have a checkpoint, good or not. The caller frees the items even if this fails.
Status run_folder_steps(const char *folder, Steps *steps);

// The step of the newest checkpoint, good or not; 0 if there is none, or no folder.
Status run_folder_last_step(const char *folder, int64_t *step);

// Opens the newest checkpoint that is whole, and reports those that are not. Close `checkpoint`
// even if this fails.
Status run_folder_open_newest(const char *folder, CheckpointNeed need, Checkpoint *checkpoint);

// Makes the folder, and keeps other trainers out until `*lock` is closed or the process ends.
Status run_folder_lock(const char *folder, int *lock);

// Fails if the disk has no room for one more checkpoint.
Status run_folder_check_space(const char *folder, size_t tensor_bytes);

// Prepares to go on from `step`: removes what an unfinished save left, and moves later checkpoints
// into set-aside/.
Status run_folder_rewind(const char *folder, int64_t step);

// Removes all but the newest `keep` checkpoints, the one with the best val_loss, and any whose
// state cannot be read.
Status run_folder_prune(const char *folder, int64_t keep);
