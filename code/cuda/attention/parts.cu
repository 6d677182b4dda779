// Adds up the gradients of keys and values over the parts of a split group, in a fixed order.

#include "cuda/attention/problem.cuh"

namespace attention {
namespace {

__global__ void add_parts(const __grid_constant__ Side keys, const __grid_constant__ Tensor parts,
                          const __grid_constant__ Tensor total) {
    if (keys.skips(blockIdx.x, keys.length)) {
        return;
    }
    const float *row = float_row(parts, blockIdx.x);
    Chunk sum = {};
    for (int64_t first = 0; first < parts.cols; first += total.cols) {
        sum = sum + load_floats(row + first, total.cols, chunk_column());
    }
    store(row_of(total, blockIdx.x), chunk_column(), sum);
}

} // namespace

void sum_parts(const Side &keys, const Tensor &parts, const Tensor &total, cudaStream_t stream) {
    launch(add_parts, chunk_grid(total.rows, total.cols, stream), keys, parts, total);
}

} // namespace attention
