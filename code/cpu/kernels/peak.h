// The speed of the micro-kernel on operands that stay in the L1 cache, which no matmul can beat.
#pragma once

#include "base/clock.h"
#include "cpu/kernels/tile.h"

enum { PEAK_WORDS = BLOCK_WORDS / 2, PEAK_TILES = 20000, PEAK_TRIALS = 12 };

static void multiply_in_cache(Packing packing) {
    _Alignas(64) Word left[TILE_ROWS * PEAK_WORDS] = {0};
    _Alignas(64) Word panel[PEAK_WORDS * PANEL_COLS] = {0};
    _Alignas(64) Word sums[TILE_ROWS * PANEL_COLS];
    const PanelProduct product = {
        .left = left,
        .left_stride = PEAK_WORDS,
        .panel = panel,
        .panel_stride = PANEL_COLS,
        .sums = sums,
        .sums_stride = PANEL_COLS,
        .rows = TILE_ROWS,
        .words = PEAK_WORDS,
    };
    for (int tile = 0; tile < PEAK_TILES; tile++) {
        multiply_panel(packing, product);
        __asm__ volatile("" : : "r"(sums) : "memory"); // the sums count as used
    }
}

// The best of several trials, since whatever else the machine does can only slow one.
static double measure_peak(Backend *backend, Format matmul) {
    const Cpu *cpu = as_cpu(backend);
    const Packing packing = packing_for(matmul);
    double seconds = INFINITY;
    for (int trial = 0; trial < PEAK_TRIALS; trial++) {
        const double start = clock_seconds();
        PARALLEL(cpu)
        multiply_in_cache(packing);
        seconds = fmin(seconds, clock_seconds() - start);
    }
    const double terms = (double)(word_terms(packing) * PEAK_WORDS);
    return 2 * terms * TILE_ROWS * PANEL_COLS * PEAK_TILES * cpu->threads / seconds;
}
