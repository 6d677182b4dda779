// How a run comes by its folder. These are for rank 0 alone.
#pragma once

#include "run/run.h"

// Names the folder if run.dir is auto, and locks it if it exists. Refuses one that holds
// checkpoints, unless the run resumes, or that has a user's file where the run would write.
Status run_claim_existing(Run *run, int64_t *last_step);

// Makes and locks the folder, unless that has been done.
Status run_claim_new(Run *run);

// The first change to what the folder holds: rewinds it to the run's step, opens the metrics and
// writes the config.
Status run_claim_open(Run *run);

// Unlocks the folder, and removes it if it was made for a run that never began.
void run_claim_release(Run *run);
