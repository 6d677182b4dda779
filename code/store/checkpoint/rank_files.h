// The files of a checkpoint that hold what only one rank has, and reading tensors that may be in
// any of them.
#pragma once

#include "store/checkpoint/checkpoint.h"

enum { NO_RANK = -1 };

typedef struct {
    char text[40];
} RankFileName;

RankFileName rank_file_name(int64_t rank);

// Whether a rank's file has a tensor.
Status checkpoint_rank_holds(const Checkpoint *checkpoint, int rank, const char *name, bool *holds);

// Loads each tensor from the first file that has it: that of `rank`, unless it is NO_RANK, then
// CHECKPOINT_OPTIMIZER, then those of all ranks in order.
Status checkpoint_load_state(const Checkpoint *checkpoint, int rank, Backend *backend,
                             NamedTensors tensors);
