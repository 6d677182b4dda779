// The shape of most kernels: a block for each row, whose threads sweep along it a chunk each.
// A row that is read twice is still in the cache the second time.
#pragma once

#include "cuda/kernels/quantize.cuh"
#include "num/elementwise.h"

constexpr int MAX_ROW_THREADS = 512;
constexpr int WARP_COLS = WARP_LANES * CHUNK;

#define ROW_KERNEL static __global__ __launch_bounds__(MAX_ROW_THREADS) void

// For a kernel that the compiler would rather have spill than give more than 64 registers.
#define ROOMY_ROW_KERNEL static __global__ __launch_bounds__(MAX_ROW_THREADS, 1) void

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
#pragma unroll
    for (int distance = WARP_LANES / 2; distance > 0; distance /= 2) {
        if (distance * CHUNK < width) {
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
        }
    }
    return value;
}

DEVICE float run_sum(float term, int width) {
    return reduce_run(term, width, [](float a, float b) { return a + b; });
}

DEVICE float run_sum(const Chunk &terms, int width) {
    return run_sum(chunk_sum(terms), width);
}

// Over the block, given the reduction over a warp and a value that changes nothing.
template <typename OverWarp>
DEVICE float reduce_block(float value, float neutral, OverWarp over_warp) {
    SHARED(of_warp, float[WARP_LANES]);
    value = over_warp(value);
    if (blockDim.x == WARP_LANES) {
        return value;
    }
    const unsigned lane = threadIdx.x % WARP_LANES;
    __syncthreads(); // the last reduction has been read
    if (lane == 0) {
        of_warp[threadIdx.x / WARP_LANES] = value;
    }
    __syncthreads();
    return over_warp(lane < blockDim.x / WARP_LANES ? of_warp[lane] : neutral);
}

DEVICE float block_sum(float term) {
    return reduce_block(term, 0, [](float x) { return run_sum(x, WARP_COLS); });
}

DEVICE float block_peak(float peak) {
    return reduce_block(peak, 0, [](float x) {
        return float_from_bits(__reduce_max_sync(ALL_LANES, magnitude_bits(x)));
    });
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
        scale = scale_within(out.format, peak);
    }
    sweep(out.cols, [&](int col) {
        const Chunk values = produce(col, true);
        if (!scaled) {
            store(row, col, values);
            return;
        }
        if (one_sweep) {
            scale = scale_within(out.format, block_peak(chunk_peak(0, values)));
        }
        store_quantized(row, col, values, scale.to_code);
    });
    if (scaled && threadIdx.x == 0) {
        out.row_scales[blockIdx.x] = scale.to_value;
    }
}

// The formulas of num/elementwise.h, with the approximate instructions and on chunks.

DEVICE float fast_exp_e(float x) {
    return fast_exp2(x * 1.44269504F);
}

DEVICE Gate fast_gate(float x) {
    return {x, fast_reciprocal(1 + fast_exp_e(-x))};
}

DEVICE Chunk multiply(bool narrow, const Chunk &a, const Chunk &b) {
    return chunk_of(narrow, [&](bool n, int i) { return element_mul(n, a.at[i], b.at[i]); });
}

DEVICE Chunk multiply(bool narrow, const Chunk &a, float factor) {
    return chunk_of(narrow, [&](bool n, int i) { return element_mul(n, a.at[i], factor); });
}

DEVICE Chunk norm_gradient(bool narrow, const Chunk &dy, const Chunk &y, float mean_dy_y,
                           float inverse) {
    return chunk_of(narrow, [&](bool n, int i) {
        return n ? norm_gradient(true, dy.at[i], y.at[i], mean_dy_y, inverse)
                 : fmaf(y.at[i], -mean_dy_y, dy.at[i]) * inverse;
    });
}
