// The CUDA back end. It serves the thread that opened it, or that last called cuda_select.
#pragma once

#include "dist/link.h"

// How many GPUs this process can see.
int cuda_count(void);

// Opens the GPU with that index, or says why it cannot be used.
Status cuda_open(int index, Backend **backend);

// A back end without a GPU, for planning a run on one. It checks formats and gives sizes as an
// RTX 4090 would, has no limit on its memory, and refuses to allocate any.
Status cuda_open_planner(Backend **backend);

// What outside libraries may do in place of octet's own kernels.
typedef enum {
    LIBRARY_EPILOGUES, // 8-bit matmuls that apply their operands' scales
    LIBRARY_ATTENTION,
    OPTIONAL_LIBRARIES,
} OptionalLibrary;

// Before the back end plans or runs anything.
void cuda_forgo(Backend *backend, OptionalLibrary library);

// Makes the back end's GPU the calling thread's device. A failure is the back end's fault.
void cuda_select(Backend *backend);

// The calling thread's current context, which stands for its device; NULL if it has none. Neither
// of these starts CUDA.
void *cuda_current_context(void);
void cuda_set_context(void *context);

// Calls `note` for the driver and each of NVIDIA's libraries that is here.
void cuda_list_versions(void (*note)(void *context, const char *name, const char *version),
                        void *context);

// device_open_link, over NCCL.
Status cuda_link_open(Backend *backend, Team *team, Link **link);
