// The operands of a quantizer that rotates. Each line, or band of lines, is rotated in the cache
// and packed from there as any other is.
#pragma once

#include "cpu/kernels/operand.h"

// Makes a matmul's 16- or 32-bit input into a left operand. Its outliers are multiplied by `alpha`.
static void pack_rotated_rows(const Cpu *cpu, const Operand *operand, const Rows *rows, float alpha,
                              Tally *tally) {
    const Format format = rows->quantizer.format;
    PARALLEL_FOR (cpu, row, rows->tensor.rows, ROWS_PER_TASK) {
        float *buffer = row_buffer(cpu, 0);
        float *apart = operand->outliers.left + row * OUTLIER_CHANNELS;
        const Line line = line_of(buffer, rows, row, apart);
        const Scale scale = scale_for_peak(format, line.peak);
        pack_left_line(operand, row, buffer, &line,
                       (Rounding){.format = format, .factor = scale.to_code}, tally);
        operand->scales[row] = scale.to_value;
        scale_into(apart, apart, alpha, OUTLIER_CHANNELS);
    }
}

// A run of rows by up to BAND_COLS columns, which stays in the L2 cache.
enum { BAND_COLS = 256, BAND_STRIDE = BAND_COLS + 16 };

static float *band_take(Arena *arena) {
    return ARENA_TAKE(arena, float, (int64_t)ROTATION_RUN *BAND_STRIDE);
}

typedef struct {
    Tensor values; // rotated
    int64_t first_row, first_col;
} RotatedBand;

static int64_t band_count(const Tensor *tensor) {
    return ceil_div(tensor->rows, ROTATION_RUN) * ceil_div(tensor->cols, BAND_COLS);
}

static RotatedBand rotated_band(Arena *arena, const Tensor *tensor, int64_t index) {
    const int64_t across = ceil_div(tensor->cols, BAND_COLS);
    RotatedBand band = {.first_row = index / across * ROTATION_RUN,
                        .first_col = index % across * BAND_COLS};
    const Tensor slab =
        tensor_cols(*tensor, band.first_col, min_i64(BAND_COLS, tensor->cols - band.first_col));
    band.values = tensor_of_floats(band_take(arena), ROTATION_RUN, slab.cols);
    band.values.stride = BAND_STRIDE;
    rotate_down(&band.values, &slab, band.first_row);
    return band;
}

static void find_rotated_peaks(const Cpu *cpu, const Columns *columns) {
    const Tensor *tensor = &columns->tensor;
    fill(columns->peaks, 0, tensor->cols);
    Deal bands = DEAL(cpu, band_count(tensor), 1);
    PARALLEL_DEAL(bands) {
        float *peaks = row_buffer(cpu, 1);
        fill(peaks, 0, tensor->cols);
        FOR_DEALT (bands, index) {
            Arena arena = worker_arena(cpu);
            const RotatedBand band = rotated_band(&arena, tensor, index);
            for (int64_t row = 0; row < ROTATION_RUN; row += PEAK_ROWS) {
                raise_column_peaks(peaks + band.first_col, row_buffer(cpu, 0), &band.values, row,
                                   PEAK_ROWS, UNIT_FACTORS);
            }
            arena_reset(&arena);
        }
        merge_peaks(columns->peaks, peaks, tensor->cols);
    }
}

// Makes the columns of an fp32 tensor into a right operand, and finds their peaks itself. Rotating
// each band twice costs less than keeping them all would.
static void pack_rotated_columns(const Cpu *cpu, const Operand *operand, const Columns *columns) {
    const int64_t terms = word_terms(operand->packing);
    find_rotated_peaks(cpu, columns);
    fit_column_scales(operand, columns);
    PARALLEL_FOR (cpu, index, band_count(&columns->tensor), 1) {
        Arena arena = worker_arena(cpu);
        const Patch patch = patch_take(&arena);
        const RotatedBand band = rotated_band(&arena, &columns->tensor, index);
        for (int64_t word = 0; word < ROTATION_RUN / terms; word++) {
            pack_slab_word(
                operand, panel_at(operand, band.first_col, band.first_row / terms + word),
                operand->stride, patch.codes, columns, &band.values, band.first_col, word);
        }
        arena_reset(&arena);
    }
    sum_all_offsets(cpu, operand);
}
