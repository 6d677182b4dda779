// A weight's columns as a right operand that is rotated. Each band is rotated in the cache, and
// packed from there as any other columns are.
#pragma once

#include "cpu/kernels/matmul/pack_columns.h"
#include "cpu/kernels/matmul/peaks.h"
#include "cpu/kernels/matmul/rotation.h"

// A band is a run of rows by up to BAND_COLS columns, which stays in the L2 cache.
enum { BAND_COLS = 256, BAND_STRIDE = BAND_COLS + 16 };

static float *band_take(Arena *arena) {
    return ARENA_TAKE(arena, float, (int64_t)ROTATION_RUN *BAND_STRIDE);
}

typedef struct {
    const Operand *operand;
    const Columns *columns;
    int64_t cols, across; // of a band, and bands
    ThreadPeaks *peaks;
} Bands;

typedef struct {
    Tensor values; // rotated
    int64_t first_row, first_col;
} RotatedBand;

static RotatedBand rotated_band(Arena *arena, const Bands *bands, int64_t index) {
    const Tensor *tensor = &bands->columns->tensor;
    RotatedBand band = {.first_row = index / bands->across * ROTATION_RUN,
                        .first_col = index % bands->across * bands->cols};
    const Tensor slab =
        tensor_cols(*tensor, band.first_col, min_i64(bands->cols, tensor->cols - band.first_col));
    band.values = tensor_of_floats(band_take(arena), ROTATION_RUN, slab.cols);
    band.values.stride = BAND_STRIDE;
    rotate_down(&band.values, &slab, band.first_row);
    return band;
}

static void measure_band(const Worker *worker, const void *context, int64_t index) {
    const Bands *bands = context;
    Arena arena = worker_arena(worker);
    const RotatedBand band = rotated_band(&arena, bands, index);
    float *peaks = own_peaks(worker, bands->peaks) + band.first_col;
    for (int64_t row = 0; row < ROTATION_RUN; row += PEAK_ROWS) {
        raise_column_peaks(peaks, row_buffer(worker, 0), &band.values, row, PEAK_ROWS,
                           UNIT_FACTORS);
    }
    arena_reset(&arena);
}

static void pack_band(const Worker *worker, const void *context, int64_t index) {
    const Bands *bands = context;
    const Operand *operand = bands->operand;
    const int64_t terms = word_terms(operand->packing);
    Arena arena = worker_arena(worker);
    const Patch patch = patch_take(&arena);
    const RotatedBand band = rotated_band(&arena, bands, index);
    for (int64_t word = 0; word < ROTATION_RUN / terms; word++) {
        pack_slab_word(operand, panel_at(operand, band.first_col, band.first_row / terms + word),
                       operand->stride, patch.codes, bands->columns, &band.values, band.first_col,
                       word);
    }
    arena_reset(&arena);
}

// For an fp32 tensor, whose peaks it finds itself. Rotating each band twice costs less than keeping
// them all would.
static void pack_rotated_columns(Cpu *cpu, const Operand *operand, const Columns *columns) {
    const Tensor *tensor = &columns->tensor;
    const int64_t down = ceil_div(tensor->rows, ROTATION_RUN);
    const int64_t cols = part_size(cpu, tensor->cols, down, RUN, BAND_COLS);
    ThreadPeaks peaks = {cpu, .buffer = 1, .merged = columns->peaks, .cols = tensor->cols};
    const Bands bands = {operand, columns, cols, ceil_div(tensor->cols, cols), &peaks};
    run_tasks(cpu, measure_band, &bands, down * bands.across);
    merge_peaks(cpu, &peaks, 0);
    fit_column_scales(operand, columns);
    run_tasks(cpu, pack_band, &bands, down * bands.across);
    sum_all_offsets(cpu, operand);
}
