// Checks that the ranks train the same model in the same way. They all call these together.
#pragma once

#include "run/run.h"

// Refuses ranks that would not even hold the same meetings while they plan.
Status ranks_check_programs(const Run *run);

// Refuses settings, data and kinds of device that differ, once the run is planned.
Status ranks_check_plans(const Run *run);

// Counts the ranks whose weights, a flat array in the back end's memory, differ from rank 0's.
Status ranks_compare_weights(const Run *run, const float *weights, int *strays);
