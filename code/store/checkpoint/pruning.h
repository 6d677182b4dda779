// Removes a run's older checkpoints. None goes whose state cannot be read, since it may be the
// best, nor one that a user has put a file into, nor that of the step `needed`.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Leaves the newest `keep`, and the one with the lowest val_loss.
Status prune_to_count(const char *folder, int64_t keep, int64_t needed);

// Removes the oldest, if that is not the newest. The one with the lowest val_loss goes last, and
// only with `lowest_too`.
Status prune_one(const char *folder, int64_t needed, bool lowest_too, bool *pruned);

// What a run that goes on from `step` could remove of the files in its folder.
typedef struct {
    size_t at_once; // what unfinished saves left
    size_t older;   // the checkpoints before that step's
    size_t newest;  // that step's, once there is a later one
    size_t best;    // its best weights, once there are better ones
} PrunableBytes;

Status prunable_bytes(const char *folder, int64_t step, PrunableBytes *bytes);
