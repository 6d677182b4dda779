// A stand-in for a GPU, to test compare_ptx: the twins themselves, with one wrong value.
#include "emulator/ptx_probes.h"

#include <string.h>

ProbeOutcome probe_device(int probe, ProbeResult *result) {
    probe_twins(probe, result);
    if (strcmp(result->name, "mma fp16") == 0) {
        result->values[PROBE_THREADS - 1][3] += 1;
    }
    return PROBE_RAN;
}
