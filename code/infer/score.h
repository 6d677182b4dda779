// A model's loss on a validation set.
#pragma once

#include "data/dataset.h"
#include "dist/team.h"
#include "gpt/model.h"

typedef struct {
    int64_t sequences, length; // of a batch; the length is the dataset's
    int64_t most_batches;      // spread evenly over the set; 0 for all of it
    bool show_progress;
    Team *team; // its ranks each take their share of every batch, and all get the whole score
} ScoreOptions;

typedef struct {
    double loss; // the mean, in nats
    int64_t tokens;
    bool interrupted; // a signal asked to stop, and the rest means nothing
} Score;

// Replaces the model's batch.
Status score_validation(Model *model, Dataset *dataset, const ScoreOptions *options, Score *score);
