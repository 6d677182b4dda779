// The variables and the token file that huggingface_hub follows.
#pragma once

#include "base/error.h"

#include <stdbool.h>

typedef struct {
    char *cache;
    char *endpoint; // without a final slash
    char *token;    // NULL if there is none; never part of a message
    bool is_offline;
    double look_up_seconds, download_seconds; // for which a server may be silent
} HubEnvironment;

Status hub_environment_read(HubEnvironment *environment); // release it even if this fails
void hub_environment_release(HubEnvironment *environment);
