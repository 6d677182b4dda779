// Compares each wrapper of cuda/runtime/ptx.cuh, on the first GPU, with its twin in the emulator.
// The exit status is 0 if all agree, and the last line is a summary.
#include "emulator/ptx_probes.h"

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

static bool same(float device, float twin, float tolerance) {
    return device == twin || (isnan(device) && isnan(twin)) ||
           fabsf(device - twin) < tolerance * fabsf(twin);
}

static bool agree(const ProbeResult *device, const ProbeResult *twin) {
    for (int thread = 0; thread < PROBE_THREADS; thread++) {
        for (int i = 0; i < PROBE_VALUES; i++) {
            if (!same(device->values[thread][i], twin->values[thread][i], twin->tolerance)) {
                printf("%-16sdiffers: value %d of thread %d is %.9g, but its twin's is %.9g\n",
                       twin->name, i, thread, device->values[thread][i], twin->values[thread][i]);
                return false;
            }
        }
    }
    printf("%-16sagrees\n", twin->name);
    return true;
}

int main(void) {
    static ProbeResult device;
    static ProbeResult twin;
    int compared = 0;
    int agreed = 0;
    for (int probe = 0; probe < probe_count(); probe++) {
        const ProbeOutcome outcome = probe_device(probe, &device);
        if (outcome == PROBE_FAILED) {
            return EXIT_FAILURE;
        }
        probe_twins(probe, &twin);
        if (outcome == PROBE_UNSUPPORTED) {
            printf("%-16sis not on this GPU\n", twin.name);
        } else {
            compared++;
            agreed += agree(&device, &twin);
        }
    }
    printf("%d of %d probes agree with their twins\n", agreed, compared);
    return agreed == compared ? EXIT_SUCCESS : EXIT_FAILURE;
}
