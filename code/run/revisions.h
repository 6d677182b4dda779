// A run records what it took from the hub, model.init and data.tokenizer, as hf:ORG/NAME@COMMIT.
#pragma once

#include "dist/team.h"
#include "settings/settings.h"

#include <jansson.h>

// For a new run: fetches both, and names their commits.
Status revisions_pin(Settings *settings);

// Gives the other ranks the commits of rank 0.
Status revisions_share(Team *team, Settings *settings);

// For a resumed run: takes the commits from its checkpoint's settings, without the network.
Status revisions_keep(const json_t *stored, Settings *settings);
