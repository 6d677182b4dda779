// The MODEL of a command line, on a device and ready to run forward.
#pragma once

#include "cli/command.h"
#include "train/saved_model.h"

typedef struct {
    SavedModel saved;
    Backend *backend;
    Model *model; // NULL until loaded_model_place
} LoadedModel;

// Opens the first operand with the overrides, hands it to `use`, and closes it.
Status loaded_model_run(Invocation *call, Status (*use)(LoadedModel *loaded, Invocation *call));

// Makes room for batches of this size, uploads the weights, and says which formats they run in.
Status loaded_model_place(LoadedModel *loaded, int64_t sequences, int64_t length);
