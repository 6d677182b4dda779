// Keeps a run's best weights in RUN/best.
//
// A young run improves at every validation, and writing each time could cost more than training. So
// new best weights wait, in a checkpoint or in a copy in the host's memory, until writing them is
// within a small share of the run's time. They never wait past a later checkpoint unless one holds
// them, so a run that is killed and resumed finds them again.
#pragma once

#include "store/checkpoint/checkpoint.h"

typedef struct Run Run;

typedef enum { BEST_WRITTEN, BEST_IN_MODEL, BEST_IN_MEMORY, BEST_IN_CHECKPOINT } BestPlace;

typedef struct {
    int64_t step;    // 0 while there are none
    double val_loss; // NaN likewise

    // The rest is rank 0's.
    bool is_displaced; // what the folder has as its best is not this run's, and is to be set aside
    BestPlace place;
    CheckpointState state;               // without its settings
    float *copy;                         // of the trained array
    double spent_seconds, write_seconds; // of this sitting, and of its slowest write
} Best;

// Finds the best weights so far, and scores them again if the validation's tokens have changed. All
// ranks call this, while the model holds no weights of worth.
Status best_restore(Run *run);

// Takes the model's weights, which have just been validated, for the best. best_tend must follow
// before the next step.
void best_take(Run *run);

// The rest do nothing but on rank 0. Around the saving of a checkpoint:
Status best_before_checkpoint(Run *run);
void best_after_checkpoint(Run *run);

// Writes the weights if there is time for that, and otherwise sees that they outlast the next step.
Status best_tend(Run *run);

// Writes them if they have not been.
Status best_write(Run *run);

// The step of a checkpoint that must not be pruned yet, or 0.
static inline int64_t best_needs_step(const Best *best) {
    return best->place == BEST_IN_CHECKPOINT ? best->step : 0;
}
