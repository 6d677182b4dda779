// A CPU back end whose operations a test may replace, to show that a check notices a fault.
#pragma once

#include "ops/backend.h"

// What the back end calls; it starts as a copy of `sound_ops`.
extern BackendOps faulty_ops;
extern const BackendOps *sound_ops;

// Takes over the table of an open CPU back end, whose memory the host can reach.
void make_faulty(Backend *backend);
