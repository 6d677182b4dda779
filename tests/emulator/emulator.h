// A GPU emulator, which runs the shipped kernels on the CPU with a fibre for each thread.
//
// It is stricter than a device. Each of these prints its cause and aborts: a launch beyond the
// limits, threads that part ways at a barrier or a warp operation (a device might deadlock), a
// misaligned access, and a copy that is never waited for. Shared memory starts as NaN. It says
// nothing of speed or of memory ordering, and serves one host thread at a time.
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// The order of blocks, warps and lanes. A warp runs as far ahead of the others as barriers allow,
// so a missing barrier changes the result in at least one order.
typedef enum {
    EMULATOR_ASCENDING,
    EMULATOR_DESCENDING,
    EMULATOR_SHUFFLED,
    EMULATOR_ORDERS,
} EmulatorOrder;

typedef struct {
    EmulatorOrder order;       // at first, OCTET_EMULATOR_ORDER: ascending, descending or shuffled
    size_t shared_bytes_limit; // of a block; at first 99 KB, the least of the supported cards
    bool count_bank_conflicts; // which takes time
    bool short_fp8_sums;       // mma.sync adds as on Ada, and not in fp32; at first it does
} EmulatorSettings;

// Running totals. Tests may reset them.
typedef struct {
    int64_t launches;
    int64_t mma_instructions;
    int64_t shared_accesses; // by a warp, through the wrappers of ptx.cuh
    int64_t bank_conflicts;  // the extra turns that those took
} EmulatorCounts;

extern EmulatorSettings emulator_settings;
extern EmulatorCounts emulator_counts;

// A kernel with its shape and a copy of its arguments.
typedef struct EmulatorLaunch EmulatorLaunch;

// Takes ownership of each launch, and may keep it to replay in a graph. Without one, a launch runs
// at once.
typedef void EmulatorSubmit(EmulatorLaunch *launch, cudaStream_t stream);

void emulator_set_submit(EmulatorSubmit *submit);
void emulator_run(const EmulatorLaunch *launch);
void emulator_free(EmulatorLaunch *launch);

// The aligned 8-byte words of a launch's arguments, padding cleared. Its pointers are among them.
const uint64_t *emulator_argument_words(const EmulatorLaunch *launch, size_t *count);

#ifdef __cplusplus
}
#endif
