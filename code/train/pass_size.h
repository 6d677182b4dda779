// train.micro_batch and train.recompute, where they are left to the program. A CPU takes the whole
// batch in one pass and does not recompute. On a GPU they are chosen from the card's memory.
#pragma once

#include "train/plan.h"

// Writes both into the settings and the plan, and says what it chose. A resumed run keeps those of
// its `earlier` settings while they fit; that is NULL for a new run. If nothing fits, the plan is
// the smallest that the settings allow. The ranks of a plan all call this, and get the same values.
Status pass_size_settle(const Backend *backend, const Settings *earlier, Settings *settings,
                        TrainingPlan *plan);
