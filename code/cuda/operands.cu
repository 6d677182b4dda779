// The kernels around an 8-bit matmul: they scale, balance, dither and transpose its operands.
//
// The backward pass reads dY three times, because each pass needs the last one's peaks: by rows for
// dX's operand and the balance; for the peaks of the balanced columns; and for dW's operand.
#include "cuda/rotation.cuh"

template <bool ROTATES> ROW_KERNEL quantize_rows_kernel(const QuantizeRows op) {
    const int64_t row = blockIdx.x;
    const Row from = row_of(op.from, row);
    const Row x = row_of(op.x, row);
    const bool keeps_outliers = op.apart.data != nullptr;
    const auto source = [&](int col) { return load(from, col); };
    const auto line = [&](int col) {
        if constexpr (ROTATES) {
            return rotated(keeps_outliers ? without(op.outliers, source(col), col) : source(col));
        } else {
            return source(col);
        }
    };
    Row to = row_of(op.to, row);
    to.cols = ROTATES ? to.cols : from.cols; // other padding is written apart, and not tallied
    const float peak = op.fixed_peak != nullptr ? *op.fixed_peak : row_peak(to.cols, line);
    const Scale scale = scale_for_peak(to.format, peak);
    const Noise noise = noise_for_row(op.dither, DITHER_INPUT_GRADIENT, row);
    sweep(to.cols, [&](int col) { store_scaled(to, col, line(col) * scale.to_code, noise); });
    if (ROTATES && keeps_outliers) {
        copy_outliers(op.outliers, from, row_of(op.apart, row));
    }
    for (int col = to.cols + (int)threadIdx.x; col < op.to.cols; col += (int)blockDim.x) {
        to.data[col] = 0;
    }
    if (threadIdx.x == 0) {
        op.to.row_scales[row] = scale.to_value * op.alpha;
    }
    if (x.cols > 0) {
        const float from_peak = ROTATES ? row_peak(from.cols, source) : peak;
        const float x_peak = row_peak(x.cols, [&](int col) { return load(x, col); });
        if (threadIdx.x == 0) {
            const Balance balance = balance_for_peaks(from_peak, x_peak);
            op.gradient_factors[row] = balance.gradient;
            op.input_factors[row] = x.scale * balance.input;
        }
    }
}

void cuda_quantize_rows(Backend *backend, const QuantizeRows *op) {
    launch_rows(op->rotates ? quantize_rows_kernel<true> : quantize_rows_kernel<false>, backend,
                op->to.rows, op->to.cols, *op);
}

// The kernels that work on columns give each thread a *strip*: a chunk from each of 16 rows, which
// is 16 bytes of each of 8 rows once transposed.
constexpr int STRIP_ROWS = 16;

constexpr int PEAK_WARPS = 8; // one below the other
constexpr int PEAK_COLS = WARP_LANES * CHUNK;
static_assert(PEAK_WARPS * WARP_LANES == PEAK_COLS, "a thread for each column");

static __global__ __launch_bounds__(PEAK_COLS) void column_peaks_kernel(const Tensor tensor,
                                                                        float *peaks) {
    SHARED(of_warp, float[PEAK_WARPS][PEAK_COLS]);
    const int warp = (int)threadIdx.x / WARP_LANES;
    const int own_col = (int)threadIdx.x % WARP_LANES * CHUNK;
    const int first_col = (int)blockIdx.y * PEAK_COLS;
    const int64_t first_row = ((int64_t)blockIdx.x * PEAK_WARPS + warp) * STRIP_ROWS;
    Chunk own = {};
#pragma unroll 1
    for (int64_t row = first_row; row < first_row + STRIP_ROWS; row++) {
        const Chunk values = load(row_of(tensor, row), first_col + own_col);
        own = chunk_of([&](int i) { return peak_with(own.at[i], values.at[i]); });
    }
    store_floats(of_warp[warp], PEAK_COLS, own_col, own);
    __syncthreads();

    float peak = 0;
    for (int i = 0; i < PEAK_WARPS; i++) {
        peak = peak_with(peak, of_warp[i][threadIdx.x]);
    }
    const int col = first_col + (int)threadIdx.x;
    if (col < tensor.cols) {
        // Magnitudes order as their bits do, and a maximum is the same in any order.
        atomicMax(reinterpret_cast<unsigned *>(&peaks[col]), float_to_bits(peak));
    }
}

ROW_KERNEL share_peak_kernel(float *peaks, int64_t count) {
    const float peak = row_peak(count, [&](int col) { return load_floats(peaks, count, col); });
    sweep(count,
          [&](int col) { store_floats(peaks, count, col, chunk_of([&](int) { return peak; })); });
}

void cuda_column_peaks(Backend *backend, const Tensor *tensor, bool one_scale, float *peaks) {
    const dim3 grid((unsigned)ceil_div(tensor->rows, PEAK_WARPS * STRIP_ROWS),
                    (unsigned)ceil_div(tensor->cols, PEAK_COLS));
    launch(column_peaks_kernel, {grid, PEAK_COLS, 0, cuda_stream(backend)}, *tensor, peaks);
    if (one_scale) {
        launch_rows(share_peak_kernel, backend, 1, tensor->cols, peaks, tensor->cols);
    }
}

// A block's strips, side by side and one below the other. A warp reads 64 neighbouring values of a
// row and writes 64 neighbouring bytes, so it uses whole sectors without any shared memory.
constexpr int TILE_STRIPS_ACROSS = 8;
constexpr int TILE_STRIPS_DOWN = 16;
constexpr int TILE_THREADS = TILE_STRIPS_ACROSS * TILE_STRIPS_DOWN;

DEVICE Codes encode_scaled(Format format, const Chunk &scaled, Noise noise, int col) {
    switch (format) {
    case FORMAT_E4M3: return encode<FORMAT_E4M3>(scaled, noise, col);
    case FORMAT_E5M2: return encode<FORMAT_E5M2>(scaled, noise, col);
    default: return encode<FORMAT_INT8>(scaled, noise, col);
    }
}

// Quantises four rows of a strip, and gives a word for each column. The loop is not unrolled, so it
// cannot index registers by row: each code enters at the top of its word and is shifted down.
DEVICE Codes quantize_four_rows(const QuantizeColumns &op, int64_t first_row, int col,
                                const Chunk &to_code) {
    Codes columns = {};
#pragma unroll 1
    for (int64_t row = first_row; row < first_row + 4; row++) {
        const Chunk scaled = load(row_of(op.from, row), col) * to_code;
        const Noise noise = noise_for_row(op.dither, DITHER_WEIGHT_GRADIENT, row);
        const Codes codes = encode_scaled(op.to.format, scaled, noise, col);
        EACH_IN_CHUNK(i) {
            const uint32_t selector = 0x4321U + 0x1000U * (i % 4);
            columns.words[i] = __byte_perm(columns.words[i], codes.words[i / 4], selector);
        }
    }
    return columns;
}

static __global__
__launch_bounds__(TILE_THREADS) void quantize_columns_kernel(const QuantizeColumns op) {
    const int across = (int)(blockIdx.y * TILE_STRIPS_ACROSS + threadIdx.x % TILE_STRIPS_ACROSS);
    const int64_t down = (int64_t)blockIdx.x * TILE_STRIPS_DOWN + threadIdx.x / TILE_STRIPS_ACROSS;
    const int col = across * CHUNK;
    const int64_t first_row = down * STRIP_ROWS;
    if (col >= op.to.rows || first_row >= op.to.cols) {
        return;
    }
    const Chunk peaks = load_floats(op.peaks, op.from.cols, col);
    const auto scale_at = [&](int i) { return scale_for_peak(op.to.format, peaks.at[i]); };
    if (first_row == 0) {
        const Chunk to_value = chunk_of([&](int i) { return scale_at(i).to_value; });
        store_floats(op.to.row_scales, op.to.rows, col, to_value * op.alpha);
    }
    const Chunk to_code = chunk_of([&](int i) { return scale_at(i).to_code; });

    uint4 strips[CHUNK] = {};
#pragma unroll 1
    for (int row = 0; row < STRIP_ROWS; row += 4) {
        const Codes columns = quantize_four_rows(op, first_row + row, col, to_code);
        EACH_IN_CHUNK(i) {
            strips[i] = {strips[i].y, strips[i].z, strips[i].w, columns.words[i]};
        }
    }
    EACH_IN_CHUNK(i) {
        if (col + i < op.to.rows) {
            static_cast<uint4 *>(tensor_row_data(&op.to, col + i))[down] = strips[i];
        }
    }
}

void cuda_quantize_columns(Backend *backend, const QuantizeColumns *op) {
    const dim3 grid((unsigned)ceil_div(op->to.cols, TILE_STRIPS_DOWN * STRIP_ROWS),
                    (unsigned)ceil_div(op->to.rows, TILE_STRIPS_ACROSS * CHUNK));
    launch(quantize_columns_kernel, {grid, TILE_THREADS, 0, cuda_stream(backend)}, *op);
}

ROW_KERNEL add_product_kernel(const Tensor product, float alpha, bool accumulate, const Tensor to) {
    const Row from = row_of(product, blockIdx.x);
    float *sums = float_row(to, blockIdx.x);
    sweep(to.cols, [&](int col) {
        const Chunk old = accumulate ? load_floats(sums, to.cols, col) : Chunk{};
        store_floats(sums, to.cols, col, old + load(from, col) * alpha);
    });
}

void cuda_add_product(Backend *backend, const Tensor *product, float alpha, bool accumulate,
                      const Tensor *to) {
    launch_rows(add_product_kernel, backend, to->rows, to->cols, *product, alpha, accumulate, *to);
}
