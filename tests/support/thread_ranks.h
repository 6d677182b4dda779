// Runs a function as each rank of a team, on a thread of its own.
#pragma once

#include "dist/team.h"

typedef void RankMain(Team *team, void *context);

// Returns once all have. The team's `host` is a Mail.
void run_ranks(int ranks, double timeout, RankMain *rank_main, void *context);
