// Small kernels that each exercise wrappers of cuda/runtime/ptx.cuh on fixed pseudo-random
// operands. They are compiled twice, for a device and for the emulator.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

enum { PROBE_THREADS = 16384, PROBE_VALUES = 8 };

typedef struct {
    const char *name;
    float tolerance; // relative; 0 unless the instruction is an approximation
    __attribute__((aligned(16))) float values[PROBE_THREADS][PROBE_VALUES];
} ProbeResult;

int probe_count(void);

void probe_twins(int probe, ProbeResult *result);

typedef enum { PROBE_RAN, PROBE_UNSUPPORTED, PROBE_FAILED } ProbeOutcome;

// Prints the cause of a failure.
ProbeOutcome probe_device(int probe, ProbeResult *result);

#ifdef __cplusplus
}
#endif
