// The collectives of a GPU's memory. NCCL is loaded at run time, so that the program starts on a
// machine without it. Every wait has a deadline, and all but the closing one are polled for errors.
#pragma once

#include "dist/team.h"

#include <cuda_runtime_api.h>

// 10000 * major + 100 * minor + patch; 0 if there is no NCCL that octet can use.
int nccl_version(void);

// All ranks call this, each with its own GPU selected. The collectives are enqueued on `stream`.
// Close `*all` even if this fails.
Status nccl_open(Team *team, cudaStream_t stream, Collectives **all);

// Waits for all the work on the stream.
Status nccl_wait(Collectives *all);

// After a failure this aborts what is under way, within the team's limit_wait. Accepts NULL.
void nccl_close(Collectives *all);
