// Times each operation of a back end, by standing in front of its table. Every operation is then
// waited for, and `repeat` replays nothing, so the whole is slower on a GPU.
#pragma once

#include "ops/backend.h"

typedef struct {
    char name[64]; // the operation, and for matmuls and attention the shape
    int64_t calls;
    double seconds;
    double fine_seconds; // see BackendOps; 0 if the back end does not say
    double operations;   // multiplications and additions, in matmuls and attention; else 0
    double bytes;        // that the other operations must read and write; else 0
} KernelTime;

typedef struct Profile Profile;

Status profile_attach(Backend *backend, Profile **profile);
void profile_detach(Profile *profile); // also frees it; accepts NULL

// The slowest first. Valid until the next operation.
const KernelTime *profile_kernels(Profile *profile, int64_t *count);
