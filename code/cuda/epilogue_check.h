// Compares the matmuls that apply their scales with octet's own path, which takes cuBLASLt's raw
// sums and applies the scales as it reads them.
#pragma once

#include "ops/backend.h"

// One product of the check. It has no padding, so that it can be compared as bytes.
typedef struct {
    int64_t rows, cols, terms;
    int64_t stride; // of both operands; more than `terms` for a slice of a long sum
    Format left, right, out;
    int32_t accumulates;
} Trial;

typedef struct {
    Trial *trials; // owned
    int64_t count, capacity;
} PassedTrials;

// check_libraries, for LIBRARY_EPILOGUES.
Status cuda_check_epilogues(Backend *backend, const Workload *workload);
