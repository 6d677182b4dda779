// RMS norms of the residual stream.
#include "cuda/kernels/peaks.cuh"

#include <type_traits>

// Means over the groups of a row. A short group lies within a warp, which sums it when asked. The
// mean over a whole row takes a sweep beforehand.
struct GroupMeans {
    bool whole_row;
    float of_row;

    MEMBER float operator()(const Chunk &a, const Chunk &b) const {
        return whole_row ? of_row : run_sum(chunk_dot(a, b), GROUP_WIDTH) * (1.0F / GROUP_WIDTH);
    }
};

// Of the products a(place) * b(place).
template <typename Walk, typename A, typename B>
DEVICE GroupMeans group_means(const Norm &norm, const A &a, const B &b) {
    if (norm.group == GROUP_WIDTH) {
        return {false, 0};
    }
    float sum = 0;
    Walk::sweep((int)norm.group, [&](Place place) { sum += chunk_dot(a(place), b(place)); });
    return {true, block_sum(sum) * fast_reciprocal((float)(int)norm.group)};
}

template <typename Walk>
DEVICE Chunk with_gain(const Norm &norm, int cols, int col, const Chunk &values) {
    if (norm.gain == nullptr) {
        return values;
    }
    const typename Walk::Floats gain(norm.gain, cols);
    return multiply(Walk::narrow(norm.narrow), values, gain.load(col));
}

template <typename Walk> ROW_KERNEL norm_forward_kernel(const NormForward op) {
    using Floats = typename Walk::Floats;
    const Norm &norm = op.norm;
    const int cols = (int)op.x.cols;
    const auto x = Walk::read(Floats(op.x, blockIdx.x));
    const auto addend = Walk::read(typename Walk::Product(op.addend, blockIdx.x));
    const auto sums = Walk::hold(cols, [&](Place place) { return x(place) + addend(place); });
    const GroupMeans mean_square = group_means<Walk>(norm, sums, sums);
    const Floats sum_out(op.sum, blockIdx.x);
    Walk::write_row(op.out, [&](Place place, bool last) {
        const Chunk sum = sums(place);
        if (last) {
            sum_out.store(place.col, sum);
        }
        const float inverse = fast_inverse_root(mean_square(sum, sum) + norm.epsilon);
        return with_gain<Walk>(norm, cols, place.col,
                               multiply(Walk::narrow(norm.narrow), sum, inverse));
    });
}

void cuda_norm_forward(Backend *backend, const NormForward *op) {
    count_launch(backend, op->x, op->addend, op->sum, op->out);
    const HotIf hot = HotIf(op->x.cols, op->norm.narrow)
                          .floats({op->x, op->sum})
                          .vector(op->norm.gain)
                          .out(op->out);
    // An absent addend passes for an fp32 one.
    with_walk_for<Bf16Row, Fp32Row, Int8Sums, Fp8Sums>(hot, op->addend, [&](auto walk) {
        walk.launch(norm_forward_kernel<decltype(walk)>, backend, op->x.rows, op->x.cols, *op);
    });
}

// Adds the row's share of the gain's gradient to `part`, unless that is NULL.
template <typename Walk>
DEVICE void norm_backward_row(const NormBackward &op, int64_t row, float *part) {
    using Floats = typename Walk::Floats;
    const Norm &norm = op.norm;
    const bool narrow = Walk::narrow(norm.narrow);
    const int cols = (int)op.x.cols;
    const auto x = Walk::read(Floats(op.x, row));
    // There are no registers for int8's raw sums, so those are read twice.
    using Reader =
        std::conditional_t<std::is_same_v<typename Walk::Product, Int8Sums>, General, Walk>;
    const auto d_out = Reader::read(typename Walk::Product(op.product, row));
    const GroupMeans mean_square = group_means<Walk>(norm, x, x);
    const auto dy_at = [&](Place place) {
        return with_gain<Walk>(norm, cols, place.col, d_out(place));
    };
    const GroupMeans mean_dy_x = group_means<Walk>(norm, dy_at, x);
    const Floats gain_part(part, cols);
    typename Walk::template Written<Floats> dx = {Floats(op.dx, row)};
    const Floats earlier(float_row(op.dx, row), op.accumulate ? cols : 0);
    Walk::sweep(cols, [&](Place place) {
        const Chunk old = earlier.load(place.col);
        const Chunk values = x(place);
        const float inverse = fast_inverse_root(mean_square(values, values) + norm.epsilon);
        const Chunk y = multiply(narrow, values, inverse);
        if (part != nullptr) {
            gain_part.store(place.col, gain_part.load(place.col) + d_out(place) * y);
        }
        const Chunk dy = dy_at(place);
        const float mean_dy_y = mean_dy_x(dy, values) * inverse;
        dx.put(place, old + norm_gradient(narrow, dy, y, mean_dy_y, inverse));
    });
    note_peaks<Walk>(op.peaks, row, dx);
}

// With `parts`, block b takes every gridDim.x-th row, and sums the gain's gradient in its part b.
template <typename Walk>
ROOMY_ROW_KERNEL norm_backward_kernel(const NormBackward op, float *parts) {
    const int cols = (int)op.x.cols;
    float *part = parts != nullptr ? parts + (int64_t)blockIdx.x * cols : nullptr;
    if (part != nullptr) {
        const typename Walk::Floats sums(part, cols);
        Walk::sweep(cols, [&](Place place) { sums.store(place.col, {}); });
    }
#pragma unroll 1
    for (int row = (int)blockIdx.x; row < op.x.rows; row += (int)gridDim.x) {
        norm_backward_row<Walk>(op, row, part);
    }
}

// A block for each chunk of columns, whose threads share out the parts.
ROW_KERNEL add_parts_kernel(const float *parts, int64_t count, int64_t cols, float *total) {
    const int col = (int)blockIdx.x * CHUNK;
    Chunk sums = {};
    for (int64_t part = threadIdx.x; part < count; part += blockDim.x) {
        sums = sums + load_floats(parts + part * cols, cols, col);
    }
    sums = chunk_of([&](int i) { return block_sum(sums.at[i]); });
    if (threadIdx.x == 0) {
        store_floats(total, cols, col, load_floats(total, cols, col) + sums);
    }
}

void cuda_add_parts(Backend *backend, const float *parts, int64_t count, int64_t cols,
                    float *total) {
    cuda_count_launch(backend, 2.0 * (double)(count * cols) * sizeof(float)); // and their writing
    launch_rows(add_parts_kernel, backend, ceil_div(cols, CHUNK), count, parts, count, cols, total);
}

void cuda_norm_backward(Backend *backend, const NormBackward *op, float *parts,
                        int64_t part_floats) {
    count_launch(backend, op->x, op->product, op->dx, op->accumulate ? op->dx : Tensor{});
    const int64_t cols = op->x.cols;
    const bool trains_gain = op->d_gain != nullptr;
    const int64_t blocks =
        trains_gain ? min_i64(min_i64(op->x.rows, MAX_GAIN_PARTS), part_floats / cols) : op->x.rows;
    const HotIf hot = HotIf(cols, op->norm.narrow).floats({op->x, op->dx}).vector(op->norm.gain);
    with_walk(hot, op->product, [&](auto walk) {
        walk.launch(norm_backward_kernel<decltype(walk)>, backend, blocks, cols, *op,
                    trains_gain ? parts : nullptr);
    });
    if (trains_gain) {
        cuda_add_parts(backend, parts, blocks, cols, op->d_gain);
    }
}
