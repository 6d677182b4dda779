// The model that some settings describe, before it is on a device: its shape, its tokenizer, its
// data, and where its first weights come from.
#pragma once

#include "load/saved_model.h"

typedef struct {
    ModelShape shape;
    bool has_origin;
    bool is_resumed;
    SavedModel origin;    // model.init, or the checkpoint that is resumed
    Tokenizer *tokenizer; // data.tokenizer, if it is named and there is no origin
    Dataset *dataset;     // NULL until blueprint_open_data
} Blueprint;

// `resume` is a run folder or a checkpoint to go on from, or NULL. Until the data is open, the
// vocabulary is what the settings say, or else that of bytes. Close `blueprint` even if this fails.
Status blueprint_open(const Settings *settings, const char *resume, Blueprint *blueprint);
void blueprint_close(Blueprint *blueprint); // accepts a zeroed one

// The same for a checkpoint whose optimizer state, that of all ranks, another rank has checked.
Status blueprint_open_verified(const Settings *settings, const char *checkpoint,
                               Blueprint *blueprint);

Status blueprint_open_data(Blueprint *blueprint, const Settings *settings);

// Loads the origin's weights, or else fresh ones, for training.
Status blueprint_load(const Blueprint *blueprint, uint64_t seed, Weights *weights);
