// How much data there is.
#pragma once

#include "data/dataset.h"

// The tokens of options->train, in a time that their number does not change: counted in token files
// and in the first megabytes of documents, and the rest scaled. Refuses a pipe, which could not be
// read again.
Status data_estimate(const DataOptions *options, int64_t *tokens);

// Start from {0}, and free `tokens`.
typedef struct {
    int64_t *tokens; // of each example: those to train on, and then those of options->val
    int64_t count, capacity;
    int64_t train_count;
} ExampleLengths;

// Finds none if the data is not examples.
Status data_measure_examples(const DataOptions *options, ExampleLengths *lengths);
