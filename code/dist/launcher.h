// Finds out from the environment whether a launcher started this process as one of several.
#pragma once

#include "dist/place.h"

#include <stdbool.h>

typedef struct {
    const char *name; // such as "mpirun"; NULL if the process is alone
    RankPlace place;
} Launcher;

// With OCTET_ALONE=1 a process is alone whatever started it. With OCTET_ALONE=0 even the only rank
// of a job is not, and exchanges its gradients with itself.
Launcher launcher_find(void);

// Whether one started this process, even as a lone rank.
bool launcher_is_present(void);
