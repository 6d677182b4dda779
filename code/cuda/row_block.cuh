// The shape of most kernels: a block for each row, whose threads sweep along it a chunk each.
// A row that is read twice is still in the cache the second time.
#pragma once

#include "cuda/chunk.cuh"
#include "num/elementwise.h"
#include "num/scale.h"

constexpr int MAX_ROW_THREADS = 512;

#define ROW_KERNEL static __global__ __launch_bounds__(MAX_ROW_THREADS) void

// Launches `rows` blocks, with the fewest threads that cover `cols` in the fewest sweeps.
template <typename Kernel, typename... Arguments>
static void launch_rows(Kernel kernel, Backend *backend, int64_t rows, int64_t cols,
                        const Arguments &...arguments) {
    if (rows > 0 && cols > 0) {
        const int64_t chunks = ceil_div(cols, CHUNK);
        const int64_t sweeps = ceil_div(chunks, MAX_ROW_THREADS);
        const int64_t threads = round_up(ceil_div(chunks, sweeps), WARP_LANES);
        launch(kernel, {(unsigned)rows, (unsigned)threads, 0, cuda_stream(backend)}, arguments...);
    }
}

DEVICE int sweep_width() {
    return (int)blockDim.x * CHUNK;
}

// Calls visit(col) for each of this thread's chunks. Every thread makes as many calls, some perhaps
// past the end of the row, so `visit` may use shuffles and barriers.
template <typename Visit> DEVICE void sweep(int64_t cols, Visit visit) {
#pragma unroll 1
    for (int first = 0; first < (int)cols; first += sweep_width()) {
        visit(first + (int)threadIdx.x * CHUNK);
    }
}

// Reductions run in a fixed order, and give every thread the result.

// Over the threads that hold a run of `width` columns, which is a power of two up to a warp's 256.
template <typename Combine> DEVICE float reduce_run(float value, int width, Combine combine) {
    for (int distance = width / CHUNK / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

DEVICE float run_sum(const Chunk &terms, int width) {
    return reduce_run(chunk_sum(terms), width, [](float a, float b) { return a + b; });
}

// Over the block, from a value that each warp's lanes agree on.
template <typename Combine> DEVICE float reduce_warps(float value, Combine combine) {
    SHARED(of_warp, float[MAX_ROW_THREADS / WARP_LANES]);
    __syncthreads(); // the last reduction has been read
    if (threadIdx.x % WARP_LANES == 0) {
        of_warp[threadIdx.x / WARP_LANES] = value;
    }
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP_LANES; warp++) {
        value = combine(value, of_warp[warp]);
    }
    return value;
}

template <typename Combine> DEVICE float reduce_block(float value, Combine combine) {
    return reduce_warps(reduce_run(value, WARP_LANES * CHUNK, combine), combine);
}

DEVICE float block_sum(float term) {
    return reduce_block(term, [](float a, float b) { return a + b; });
}

DEVICE float block_peak(float peak) {
    const float of_warp = float_from_bits(__reduce_max_sync(ALL_LANES, magnitude_bits(peak)));
    return reduce_warps(of_warp, [](float a, float b) { return peak_with(a, b); });
}

// The sum, and the peak, of the chunks terms(col) of a whole row.
template <typename Terms> DEVICE float row_sum(int64_t cols, Terms terms) {
    float sum = 0;
    sweep(cols, [&](int col) { sum += chunk_sum(terms(col)); });
    return block_sum(sum);
}

template <typename Terms> DEVICE float row_peak(int64_t cols, Terms terms) {
    float peak = 0;
    sweep(cols, [&](int col) { peak = chunk_peak(peak, terms(col)); });
    return block_peak(peak);
}

// Writes this block's row of `out`, in any format, from the chunks produce(col, last), which are
// zero past the end. An 8-bit row needs its peak first, so one that is too wide for the block's
// registers is produced twice. `produce` may write to memory only when `last` is set.
template <typename Produce> DEVICE void write_row(const Tensor &out, Produce produce) {
    const Row row = row_of(out, blockIdx.x);
    const bool scaled = format_is_scaled(out.format);
    const bool one_sweep = out.cols <= sweep_width();
    Scale scale = {1, 1};
    if (scaled && !one_sweep) {
        const float peak = row_peak(out.cols, [&](int col) { return produce(col, false); });
        scale = scale_for_peak(out.format, peak);
    }
    sweep(out.cols, [&](int col) {
        const Chunk values = produce(col, true);
        if (!scaled) {
            store(row, col, values);
            return;
        }
        if (one_sweep) {
            scale = scale_for_peak(out.format, block_peak(chunk_peak(0, values)));
        }
        store_scaled(row, col, values * scale.to_code);
    });
    if (scaled && threadIdx.x == 0) {
        out.row_scales[blockIdx.x] = scale.to_value;
    }
}

// The formulas of num/elementwise.h, on chunks.

DEVICE Chunk multiply(bool narrow, const Chunk &a, const Chunk &b) {
    return chunk_of(narrow, [&](bool n, int i) { return element_mul(n, a.at[i], b.at[i]); });
}

DEVICE Chunk multiply(bool narrow, const Chunk &a, float factor) {
    return chunk_of(narrow, [&](bool n, int i) { return element_mul(n, a.at[i], factor); });
}

DEVICE Chunk norm_gradient(bool narrow, const Chunk &dy, const Chunk &y, float mean_dy_y,
                           float inverse) {
    return chunk_of(narrow, [&](bool n, int i) {
        return norm_gradient(n, dy.at[i], y.at[i], mean_dy_y, inverse);
    });
}

// Where this block's row keeps a number, such as 1/rms, for the run of columns that holds `col`.
DEVICE int64_t run_index(int64_t cols, int width, int col) {
    return (int64_t)blockIdx.x * ((int)cols / width) + col / width;
}
