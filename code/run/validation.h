// A run's val_loss: the curve, which is measured on the same tokens each time, and the final
// result, on the whole set. All ranks call these together.
#pragma once

#include "run/run.h"

static inline bool run_validates(const Run *run) {
    return dataset_facts(run->blueprint.dataset)->val_windows > 0;
}

// NaN stands for no figure yet.
static inline bool is_lower(double loss, double lowest) {
    return isfinite(loss) && (isnan(lowest) || loss < lowest);
}

// Sets up the curve: a new one, or that of the checkpoint if this sitting validates on its tokens.
// Refuses a train.patience that could never run out.
Status validation_plan(Run *run);

// Whether a checkpoint's val_loss covers the tokens that this run's does.
bool validation_is_comparable(const Run *run, const CheckpointState *state);

// The model's loss on those tokens; NaN if a signal cut it short.
Status validation_score(Run *run, double *val_loss);

// Fills in run->validation for the step just taken.
Status validation_if_due(Run *run);

// For a run that is resumed: makes up for what a signal cut short, and scores a finished one again.
Status validation_catch_up(Run *run);
