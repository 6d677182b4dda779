// A block takes a row. Every value is a hash of its place, so none needs to be kept.
#include "cuda/matmul/trial.h"

#include "cuda/kernels/chunk.cuh"

constexpr int TRIAL_THREADS = 256;
constexpr int SCALE_COLUMN = -1;

// From 0 to 65535.
DEVICE int draw(uint32_t key, int64_t row, int col) {
    return (int)(dither_mix(dither_mix(((uint64_t)key << 32) + (uint64_t)row) + (uint64_t)col) >>
                 48);
}

DEVICE Chunk trial_values(Format format, uint32_t key, int64_t row, int col) {
    const int peak = trial_peak(format);
    return chunk_of([&](int i) {
        const int number = draw(key, row, col + i);
        return format == FORMAT_FP32 ? (float)number * 0x1p-15F - 1
                                     : (float)(number % (2 * peak + 1) - peak);
    });
}

static __global__ __launch_bounds__(TRIAL_THREADS) void fill_trial_kernel(const Tensor tensor,
                                                                          uint32_t key,
                                                                          bool has_nan) {
    const int64_t row = blockIdx.x;
    Tensor codes = tensor;
    codes.row_scales = nullptr;
    const Row to = row_of(codes, row);
    for (int col = (int)threadIdx.x * CHUNK; col < to.cols; col += (int)blockDim.x * CHUNK) {
        const Chunk values = trial_values(to.format, key, row, col);
        switch (to.format) {
        case FORMAT_INT8: store_as<FORMAT_INT8>(to, col, values); break;
        case FORMAT_E4M3: store_as<FORMAT_E4M3>(to, col, values); break;
        case FORMAT_E5M2: store_as<FORMAT_E5M2>(to, col, values); break;
        default: store_as<FORMAT_FP32>(to, col, values); break;
        }
    }
    if (threadIdx.x == 0 && tensor.row_scales != nullptr) {
        const float scale = 0.5F + (float)draw(key, row, SCALE_COLUMN) * 0x1.8p-16F;
        tensor.row_scales[row] = has_nan && row == 1 ? NAN : scale;
    }
}

// The sums are exact on both sides. Each side then rounds to fp32 five times: as it converts, with
// each of three factors, and as it adds. A rounding errs by 2^-24 of a value that is within
// `bound`, and six more are allowed for a library that scales the parts of a split sum before it
// adds them. bf16 rounds once more, by 2^-8.
DEVICE bool agrees(float actual, float expected, float bound, Format format) {
    if (expected != expected) {
        return actual != actual;
    }
    const float in_fp32 = 16 * 0x1p-24F * bound;
    const float in_bf16 = format == FORMAT_BF16 ? 0x1p-8F * (fabsf(expected) + in_fp32) : 0;
    return fabsf(actual - expected) <= in_fp32 + in_bf16;
}

static __global__
__launch_bounds__(TRIAL_THREADS) void compare_trial_kernel(const CompareTrial op) {
    const Row actual = row_of(op.actual, blockIdx.x);
    const Row sums = row_of(op.sums, blockIdx.x);
    bool all_agree = true;
    for (int col = (int)threadIdx.x * CHUNK; col < sums.cols; col += (int)blockDim.x * CHUNK) {
        const Chunk old = op.accumulates
                              ? trial_values(FORMAT_FP32, op.key, op.first + blockIdx.x, col)
                              : Chunk{};
        const Chunk expected = old + load(sums, col) * op.alpha;
        const Chunk bounds =
            load_floats(sums.col_scales, sums.cols, col) * (sums.scale * op.alpha * op.sum_bound);
        const Chunk values = load(actual, col);
        EACH_IN_CHUNK(i) {
            all_agree &= agrees(values.at[i], expected.at[i], bounds.at[i] + fabsf(old.at[i]),
                                actual.format);
        }
    }
    if (!all_agree) {
        atomicMax(op.is_wrong, 1U);
    }
}

static LaunchShape shape_for(const Backend *backend, const Tensor &tensor) {
    const int64_t threads = min_i64(ceil_div(tensor.cols, CHUNK), TRIAL_THREADS);
    return {(unsigned)tensor.rows, (unsigned)round_up(threads, WARP_LANES), 0,
            cuda_stream(backend)};
}

void cuda_fill_trial(Backend *backend, const Tensor *tensor, uint32_t key, bool has_nan) {
    launch(fill_trial_kernel, shape_for(backend, *tensor), *tensor, key, has_nan);
}

void cuda_compare_trial(Backend *backend, const CompareTrial *op) {
    launch(compare_trial_kernel, shape_for(backend, op->sums), *op);
}
