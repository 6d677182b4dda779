// The speed of the multipliers alone, on registers, which no matmul can beat.
#pragma once

#include "base/clock.h"
#include "cpu/kernels/matmul/panel.h"

enum { PEAK_TRIALS = 16 };

typedef struct {
    Packing packing;
    double *multiply_adds; // of one task
} PeakTrial;

static void peak_task(const Worker *worker, const void *context, int64_t index) {
    (void)worker;
    const PeakTrial *trial = context;
    multiplier_acquire();
    const double multiply_adds = multiply_at_peak(trial->packing);
    multiplier_release();
    if (index == 0) {
        *trial->multiply_adds = multiply_adds;
    }
}

// The best of several trials, since whatever else the machine does can only slow one.
static Status measure_peak(Backend *backend, const Recipe *recipe, double *rate) {
    Cpu *cpu = as_cpu(backend);
    double multiply_adds = 0;
    double seconds = INFINITY;
    for (int trial = 0; trial < PEAK_TRIALS; trial++) {
        const double start = clock_seconds();
        run_tasks(cpu, peak_task, &(PeakTrial){packing_for(recipe->matmul), &multiply_adds},
                  cpu->threads);
        seconds = fmin(seconds, clock_seconds() - start);
    }
    *rate = 2 * multiply_adds * cpu->threads / seconds;
    return STATUS_OK;
}
