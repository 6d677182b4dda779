// What starts and ends a job's host collectives: MPI, or its absence.
#pragma once

#include "dist/collectives.h"

// `local` is this rank's place on its machine.
Status engine_start(double timeout, Collectives **host, RankPlace *local);

// May wait for the other ranks.
void engine_stop(void);

// Has the launcher end every rank.
void engine_abort(int exit_status);
