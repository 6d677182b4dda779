// Picks a back end. Nothing else outside cpu/ and cuda/ knows that they exist.
#pragma once

#include "ops/backend.h"

typedef struct {
    const char *device; // "auto", "cpu", "cuda" or "cuda:N"; NULL means auto
    const char *isa;    // the CPU's instruction set; NULL or "auto" for the best that it has
    int threads;        // 0 for every core
    bool plan_only;     // only sizes will be asked for, so a GPU need not be present
} DeviceChoice;

// Close the result with backend_close.
Status device_open(const DeviceChoice *choice, Backend **backend);

// The instruction sets that this processor can run, best first; NULL after the last.
const char *device_isa_name(int index);
