// The largest magnitudes of a tensor's rows and columns, which set its 8-bit scales. The usual
// formats are read as they are stored; for the others, `buffer` is a row buffer.
#pragma once

#include "cpu/kernels/rows.h"

static float row_peak(float *buffer, const Tensor *tensor, int64_t row) {
    const int64_t cols = tensor->cols;
    if (is_plain(tensor, FORMAT_BF16)) {
        const uint16_t *codes = tensor_row_data(tensor, row);
        uint16_t peak = 0;
        for (int64_t i = 0; i < cols; i++) {
            const uint16_t magnitude = codes[i] & 0x7fffU;
            peak = magnitude > peak ? magnitude : peak;
        }
        return format_decode(FORMAT_BF16, peak);
    }
    if (is_plain(tensor, FORMAT_INT8)) {
        const int8_t *codes = tensor_row_data(tensor, row);
        uint8_t peak = 0;
        for (int64_t i = 0; i < cols; i++) {
            const uint8_t magnitude = (uint8_t)(codes[i] < 0 ? -codes[i] : codes[i]);
            peak = magnitude > peak ? magnitude : peak;
        }
        return peak_with(0, (float)peak * tensor->row_scales[row]);
    }
    return peak_of(read_row(buffer, tensor, row), cols);
}

// Rows whose columns' peaks are raised together, so that each peak is loaded and stored once.
enum { PEAK_ROWS = 4 };

static const float UNIT_FACTORS[PEAK_ROWS] = {1, 1, 1, 1};

ALWAYS_INLINE void raise_peaks_as(Format format, float *peaks, const Tensor *tensor,
                                  int64_t first_row, const float *factors) {
    const int64_t cols = tensor->cols;
    const char *data[PEAK_ROWS];
    float scales[PEAK_ROWS];
    float own_factors[PEAK_ROWS];
    UNROLLED
    for (int row = 0; row < PEAK_ROWS; row++) {
        data[row] = tensor_row_data(tensor, first_row + row);
        scales[row] = format_is_scaled(format) ? tensor->row_scales[first_row + row] : 1;
        own_factors[row] = factors[row];
    }
    const int64_t ahead = min_i64(PEAK_ROWS, tensor->rows - PEAK_ROWS - first_row) * tensor->stride;
    EACH_REGISTER (i, 0, cols) {
        Floats lanes = load_lanes(FORMAT_FP32, peaks, i);
        UNROLLED
        for (int row = 0; row < PEAK_ROWS; row++) {
            prefetch_line(data[row] + (ahead + i) * format_bytes(format));
            const Floats values = load_lanes(format, data[row], i) * scales[row];
            lanes = peak_lanes(lanes, values * own_factors[row]);
        }
        store_lanes(FORMAT_FP32, peaks, i, lanes);
    }
}

// Raises each column's peak to the values of up to PEAK_ROWS rows, each times its factor.
static void raise_column_peaks(float *peaks, float *buffer, const Tensor *tensor, int64_t first_row,
                               int64_t rows, const float *factors) {
    const bool whole = rows == PEAK_ROWS && tensor->cols % VECTOR_LANES == 0;
    if (whole && is_plain(tensor, FORMAT_BF16)) {
        raise_peaks_as(FORMAT_BF16, peaks, tensor, first_row, factors);
    } else if (whole && is_plain(tensor, FORMAT_INT8)) {
        raise_peaks_as(FORMAT_INT8, peaks, tensor, first_row, factors);
    } else if (whole && is_plain(tensor, FORMAT_FP32)) {
        raise_peaks_as(FORMAT_FP32, peaks, tensor, first_row, factors);
    } else {
        for (int64_t row = 0; row < rows; row++) {
            raise_peaks(peaks, read_row(buffer, tensor, first_row + row), factors[row],
                        tensor->cols);
        }
    }
}

static float tensor_peak(const Cpu *cpu, const Tensor *tensor) {
    uint32_t peak = 0;
#pragma omp parallel for num_threads(cpu->threads) reduction(max : peak)
    for (int64_t row = 0; row < tensor->rows; row++) {
        const uint32_t bits = float_to_bits(row_peak(row_buffer(cpu, 0), tensor, row));
        peak = bits > peak ? bits : peak;
    }
    return float_from_bits(peak);
}

// Raises shared peaks to a thread's own. The order of maxima does not matter.
static void merge_peaks(float *peaks, const float *own, int64_t count) {
#pragma omp critical(peaks)
    raise_peaks(peaks, own, 1, count);
}
