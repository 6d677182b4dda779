// How much data there is, found in a time that its size does not change.
#pragma once

#include "data/dataset.h"

typedef struct {
    int64_t tokens;   // counted in token files and in the first megabytes of text; the rest scaled
    bool is_examples; // for fine-tuning; the JSON around them is counted too
} DataEstimate;

// Of options->train. Refuses a pipe, which could not be read again.
Status data_estimate(const DataOptions *options, DataEstimate *estimate);
