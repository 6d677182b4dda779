// One case of the suite as it runs: its name, its memory and its verdict.
//
// A trial keeps a copy of every byte that it has on the device, with guard zones around each
// buffer. Reading a result updates the copy; any other difference at the end is a stray write.
// If memory runs out or the device fails, the call does not return, and the suite stops.
#pragma once

#include "selftest/selftest.h"

typedef struct {
    Backend *backend;
    SelftestOptions options;
    SelftestResult result;
    Status status; // once this is not STATUS_OK, no more cases run
} Conformance;

typedef struct TrialMemory TrialMemory;

typedef struct {
    Backend *backend;
    const BackendOps *ops;
    bool strided;       // new tensors are views into wider ones
    int64_t widest_row; // of the tensors made so far
    uint64_t key;       // of the case's random numbers, which depend only on its name
    uint64_t draws;
    char failure[240]; // the first one; empty while all is well
    TrialMemory *memory;
} Trial;

typedef void TrialBody(Trial *trial, const void *parameters);

// Runs a case, if the options ask for its name, and records the verdict.
void trial_run(Conformance *suite, TrialBody *body, const void *parameters, const char *name, ...)
    PRINTF_LIKE(4);

// Leaves out a case that the device lacks the formats for.
void trial_skip(Trial *trial);

void trial_fail(Trial *trial, const char *format, ...) PRINTF_LIKE(2);

// A new key for base/random.h.
uint64_t trial_key(Trial *trial);

// Everything below is freed when the case ends.

// Zeroed host memory.
void *trial_host(Trial *trial, int64_t count, size_t element_bytes);

// Device memory that is all one bits: NaN in every floating format.
void *trial_device(Trial *trial, size_t bytes);

// The same, for the back end to write in as it likes.
void *trial_workspace(Trial *trial, size_t bytes);

// Device memory that holds a copy of `host`.
void *trial_upload(Trial *trial, const void *host, size_t bytes);

// Equally spaced runs of device memory.
typedef struct {
    const void *start;
    int64_t rows;
    size_t row_bytes, pitch;
} Region;

// `host` holds the rows without gaps.
void trial_write(Trial *trial, Region region, const void *host);

// Returns the rows without gaps. Whatever the back end has written there is no longer stray.
const void *trial_read(Trial *trial, Region region);

// Binds scratch memory, full of NaN, for the tensors made so far. Fills in `widest_row`.
void trial_bind(Trial *trial, Workload workload);
