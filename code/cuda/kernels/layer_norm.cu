// LayerNorm: the norm that also takes away the mean, and adds a bias.
#include "cuda/kernels/row_block.cuh"

// Turns a row's values into ones of mean 0 and deviation 1.
struct Standardizer {
    bool narrow;
    float mean, inverse;

    __device__ __forceinline__ Chunk operator()(const Chunk &x) const {
        return chunk_of(narrow,
                        [&](bool n, int i) { return standardized(n, x.at[i], mean, inverse); });
    }
};

// Reads the chunks values(col) once. Each thread follows its own, and the block pools them.
template <typename Values> DEVICE Standardizer standardizer_of(const Norm &norm, Values values) {
    Moments own = {};
    float count = 0;
    sweep(norm.group, [&](int col) {
        if (col < norm.group) {
            const Chunk x = values(col);
            EACH_IN_CHUNK(i) {
                own = moments_with(own, x.at[i], 1 / ++count);
            }
        }
    });
    const float mean = block_sum(count * own.mean) / (float)norm.group;
    const float squares = block_sum(squares_about(own, count, mean));
    return {norm.narrow, mean, inverse_rms(squares, norm.group, norm.epsilon)};
}

ROW_KERNEL layer_norm_forward_kernel(const NormForward op) {
    const Norm &norm = op.norm;
    const Row x = row_of(op.x, blockIdx.x);
    const Row addend = row_of(op.addend, blockIdx.x);
    const auto sum_at = [&](int col) { return load(x, col) + load(addend, col); };
    const Standardizer standardize = standardizer_of(norm, sum_at);
    write_row(op.out, [&](int col, bool last) {
        const Chunk sum = sum_at(col);
        if (last) {
            store_as<FORMAT_FP32>(row_of(op.sum, blockIdx.x), col, sum);
        }
        const Chunk y =
            multiply(norm.narrow, standardize(sum), load_floats(norm.gain, x.cols, col));
        const Chunk bias = load_floats(norm.bias, x.cols, col);
        return chunk_of(norm.narrow,
                        [&](bool n, int i) { return element_add(n, y.at[i], bias.at[i]); });
    });
}

void cuda_layer_norm_forward(Backend *backend, const NormForward *op) {
    count_launch(backend, op->x, op->addend, op->sum, op->out);
    launch_rows(layer_norm_forward_kernel, backend, op->x.rows, op->x.cols, *op);
}

// floats = terms, or floats += terms
DEVICE void put_floats(float *floats, int count, int col, bool add, const Chunk &terms) {
    store_floats(floats, count, col, add ? load_floats(floats, count, col) + terms : terms);
}

// With parts, block b takes every gridDim.x-th row, and sums the gradients of the gain and the bias
// in its row of each.
ROW_KERNEL layer_norm_backward_kernel(const NormBackward op, float *gain_parts, float *bias_parts) {
    const Norm &norm = op.norm;
    const int cols = (int)op.x.cols;
    for (int64_t row = blockIdx.x; row < op.x.rows; row += gridDim.x) {
        const Row product = row_of(op.product, row);
        const auto x_at = [&](int col) { return load_floats(float_row(op.x, row), cols, col); };
        const auto dy_at = [&](int col) {
            return multiply(norm.narrow, load(product, col), load_floats(norm.gain, cols, col));
        };
        const Standardizer standardize = standardizer_of(norm, x_at);
        const float mean_dy = row_sum(cols, dy_at) / (float)cols;
        const float mean_dy_y =
            row_sum(cols, [&](int col) { return dy_at(col) * standardize(x_at(col)); }) /
            (float)cols;
        sweep(cols, [&](int col) {
            const Chunk y = standardize(x_at(col));
            const Chunk dy = dy_at(col);
            const Chunk dx = chunk_of(norm.narrow, [&](bool n, int i) {
                return layer_norm_gradient(n, dy.at[i], y.at[i], mean_dy, mean_dy_y,
                                           standardize.inverse);
            });
            if (gain_parts != nullptr) {
                const Chunk d_out = load(product, col);
                const int64_t part = (int64_t)blockIdx.x * cols;
                put_floats(gain_parts + part, cols, col, row > blockIdx.x, d_out * y);
                put_floats(bias_parts + part, cols, col, row > blockIdx.x, d_out);
            }
            put_floats(float_row(op.dx, row), cols, col, op.accumulate, dx);
        });
    }
}

void cuda_layer_norm_backward(Backend *backend, const NormBackward *op, float *parts,
                              int64_t part_floats) {
    count_launch(backend, op->x, op->product, op->dx, op->accumulate ? op->dx : Tensor{});
    const int64_t cols = op->x.cols;
    float *const none = nullptr;
    if (op->d_gain == nullptr) {
        launch_rows(layer_norm_backward_kernel, backend, op->x.rows, cols, *op, none, none);
        return;
    }
    const int64_t count = min_i64(min_i64(op->x.rows, MAX_GAIN_PARTS), part_floats / (2 * cols));
    float *bias_parts = parts + count * cols;
    launch_rows(layer_norm_backward_kernel, backend, count, cols, *op, parts, bias_parts);
    cuda_add_parts(backend, parts, count, cols, op->d_gain);
    cuda_add_parts(backend, bias_parts, count, cols, op->d_bias);
}
