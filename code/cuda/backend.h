// The CUDA back end. It is used from the thread that opened it.
#pragma once

#include "dist/link.h"

// How many GPUs this process can see.
int cuda_count(void);

// Opens the GPU with that index, or says why it cannot be used.
Status cuda_open(int index, Backend **backend);

// A back end without a GPU, for planning a run on one. It checks formats and gives sizes as an
// RTX 4090 would, has no limit on its memory, and refuses to allocate any.
Status cuda_open_planner(Backend **backend);

// device_open_link, over NCCL.
Status cuda_link_open(Backend *backend, Team *team, Link **link);
