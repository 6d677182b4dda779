// The biases of linear layers.
#include "cuda/kernels/walks.cuh"

template <typename Walk> ROW_KERNEL add_bias_kernel(const AddBias op) {
    const int cols = (int)op.out.cols;
    const auto product = Walk::read(typename Walk::Product(op.product, blockIdx.x));
    const typename Walk::Floats bias(op.bias, cols);
    const typename Walk::Kept out(op.out, blockIdx.x);
    Walk::sweep(cols,
                [&](Place place) { out.store(place.col, product(place) + bias.load(place.col)); });
}

void cuda_add_bias(Backend *backend, const AddBias *op) {
    count_launch(backend, op->product, op->out);
    const HotIf hot = HotIf(op->out.cols).kept({op->out}).vector(op->bias);
    with_walk(hot, op->product, [&](auto walk) {
        walk.launch(add_bias_kernel<decltype(walk)>, backend, op->out.rows, op->out.cols, *op);
    });
}

constexpr int LEAST_SUMMED_ROWS = 16; // in a part, so that the parts cost less than reading dY
constexpr int ROWS_UNDER_WAY = 4;

// Block b sums every gridDim.x-th row in its part b. Rows past the last read as zeros.
template <typename R, int AT_ONCE> ROW_KERNEL bias_gradient_kernel(const Tensor dy, float *parts) {
    float *part = parts + blockIdx.x * dy.cols;
    sweep(dy.cols, [&](int col) {
        Chunk sums = {};
#pragma unroll 1
        for (int64_t first = blockIdx.x; first < dy.rows; first += AT_ONCE * gridDim.x) {
            Chunk terms[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                terms[i] = R(dy, first + i * gridDim.x).load(col);
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                sums = sums + terms[i];
            }
        }
        store_floats(part, dy.cols, col, sums);
    });
}

void cuda_bias_gradient(Backend *backend, const BiasGradient *op, float *parts,
                        int64_t part_floats) {
    const Tensor &dy = op->dy;
    count_launch(backend, dy);
    const int64_t count = min_i64(min_i64(ceil_div(dy.rows, LEAST_SUMMED_ROWS), MAX_GAIN_PARTS),
                                  part_floats / dy.cols);
    launch_rows(Bf16Row::takes(dy) ? bias_gradient_kernel<Bf16Row, ROWS_UNDER_WAY>
                                   : bias_gradient_kernel<AnyRow, 1>,
                backend, count, dy.cols, dy, parts);
    cuda_add_parts(backend, parts, count, dy.cols, op->d_bias);
}
