// What `octet train` trains: the settings of its CONFIG, or without one those that suit its data.
#pragma once

#include "run/run.h"

#include <limits.h>

typedef struct {
    const char *config; // or NULL
    const char *data;   // what --data names, or NULL
    const char *const *overrides;
} TrainRequest;

// The config's or the data's name, which leaves room for a number after it.
typedef struct {
    char text[NAME_MAX - 15];
} RunName;

// Fills in `name`, which options->name points into, and any options->owner. Destroy `settings` and
// close the owner even if this fails.
Status train_settings_load(const TrainRequest *request, const RunOptions *options, RunName *name,
                           Settings *settings);
