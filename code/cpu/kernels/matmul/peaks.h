// The largest magnitudes of a tensor's rows and columns, which set its 8-bit scales. The usual
// formats are read as they are stored; for the others, `buffer` is a row buffer.
#pragma once

#include "cpu/kernels/vector/rows.h"

#include <stdatomic.h>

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

typedef struct {
    const Tensor *tensor;
    _Atomic uint32_t *bits;
} TensorPeak;

static void raise_tensor_peak(const Worker *worker, const void *context, int64_t row) {
    const TensorPeak *peak = context;
    const uint32_t own = float_to_bits(row_peak(row_buffer(worker, 0), peak->tensor, row));
    for (uint32_t old = *peak->bits;
         own > old && !atomic_compare_exchange_weak(peak->bits, &old, own);) {
    }
}

static float tensor_peak(Cpu *cpu, const Tensor *tensor) {
    _Atomic uint32_t bits = 0;
    run_rows(cpu, raise_tensor_peak, &(TensorPeak){tensor, &bits}, tensor->rows, tensor->cols);
    return float_from_bits(bits);
}

// Column peaks that each thread raises apart, in one of its row buffers. The order of maxima does
// not matter.
typedef struct {
    const Cpu *cpu;
    int buffer;
    float *merged; // [cols]
    int64_t cols;
    bool begun[MOST_THREADS];
} ThreadPeaks;

static float *own_peaks(const Worker *worker, ThreadPeaks *peaks) {
    float *own = row_buffer(worker, peaks->buffer);
    if (!peaks->begun[worker->thread]) {
        peaks->begun[worker->thread] = true;
        fill(own, 0, peaks->cols);
    }
    return own;
}

static void merge_some_peaks(const Worker *worker, const void *context, int64_t part) {
    (void)worker;
    const ThreadPeaks *peaks = context;
    const int64_t first = part * SUMMED_COLS;
    for (int thread = 0; thread < peaks->cpu->threads; thread++) {
        if (peaks->begun[thread]) {
            const Worker other = worker_of(peaks->cpu, thread);
            raise_peaks(peaks->merged + first, row_buffer(&other, peaks->buffer) + first, 1,
                        min_i64(SUMMED_COLS, peaks->cols - first));
        }
    }
}

// Sets `merged` to the threads' peaks, and to at least `least`.
static void merge_peaks(Cpu *cpu, const ThreadPeaks *peaks, float least) {
    fill(peaks->merged, least, peaks->cols);
    run_rows(cpu, merge_some_peaks, peaks, ceil_div(peaks->cols, SUMMED_COLS),
             (int64_t)SUMMED_COLS * cpu->threads);
}
