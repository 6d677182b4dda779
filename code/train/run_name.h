// The folders that runs get when run.dir is auto: runs/NAME, then runs/NAME-2, and so on.
#pragma once

#include "base/error.h"

#include <stdbool.h>

#define RUNS_FOLDER "runs"

// The first that is unused, or else the last before it, if any. Frees what `*folder` held; the
// caller frees the result.
Status run_name_folder(const char *name, bool unused, char **folder);
