// The folders that runs get when run.dir is auto: runs/NAME, then runs/NAME-2, and so on.
#pragma once

#include "base/error.h"

#define RUNS_FOLDER "runs"

// Numbers count from 1. These two free what `*folder` held; the caller frees the result.
Status run_name_numbered(const char *name, int number, char **folder);

// The first that is unused, after `*number`, which becomes its own.
Status run_name_unused(const char *name, int *number, char **folder);

// The inverse of run_name_numbered; 0 for the folder of another name.
int run_name_number(const char *name, const char *folder);
