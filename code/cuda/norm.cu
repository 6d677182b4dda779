// RMS norms: of the residual stream, and of attention's heads, with RoPE.
#include "cuda/row_block.cuh"

// Sums over the groups of a row. A short group lies within a warp, which sums it when asked. The
// sum over a whole row takes a sweep beforehand.
struct GroupSums {
    bool whole_row;
    float of_row;

    __device__ __forceinline__ float operator()(const Chunk &terms) const {
        return whole_row ? of_row : run_sum(terms, GROUP_WIDTH);
    }
};

template <typename Terms> DEVICE GroupSums group_sums(const Norm &norm, Terms terms) {
    const bool whole_row = norm.group != GROUP_WIDTH;
    return {whole_row, whole_row ? row_sum(norm.group, terms) : 0};
}

DEVICE Chunk with_gain(const Norm &norm, int cols, int col, const Chunk &values) {
    if (norm.gain == nullptr) {
        return values;
    }
    return multiply(norm.narrow, values, load_floats(norm.gain, cols, col));
}

ROW_KERNEL norm_forward_kernel(const NormForward op) {
    const Norm &norm = op.norm;
    const int cols = (int)op.x.cols;
    const float *x = float_row(op.x, blockIdx.x);
    const Row addend = row_of(op.addend, blockIdx.x);
    const Row sum_out = row_of(op.sum, blockIdx.x);
    const auto sum_at = [&](int col) { return load_floats(x, cols, col) + load(addend, col); };
    const GroupSums squares = group_sums(norm, [&](int col) {
        const Chunk sum = sum_at(col);
        return sum * sum;
    });
    write_row(op.out, [&](int col, bool last) {
        const Chunk sum = sum_at(col);
        if (last) {
            store_as<FORMAT_FP32>(sum_out, col, sum);
        }
        const float inverse = inverse_rms(squares(sum * sum), norm.group, norm.epsilon);
        return with_gain(norm, cols, col, multiply(norm.narrow, sum, inverse));
    });
}

void cuda_norm_forward(Backend *backend, const NormForward *op) {
    launch_rows(norm_forward_kernel, backend, op->x.rows, op->x.cols, *op);
}

// Adds the row's share of the gain's gradient to `part`, unless that is NULL.
DEVICE void norm_backward_row(const NormBackward &op, int64_t row, float *part) {
    const Norm &norm = op.norm;
    const int cols = (int)op.x.cols;
    const float *x_row = float_row(op.x, row);
    float *dx_row = float_row(op.dx, row);
    const Row product = row_of(op.product, row);
    const GroupSums squares = group_sums(norm, [&](int col) {
        const Chunk x = load_floats(x_row, cols, col);
        return x * x;
    });
    const auto inverse_of = [&](const Chunk &x) {
        return inverse_rms(squares(x * x), norm.group, norm.epsilon);
    };
    const GroupSums dots = group_sums(norm, [&](int col) {
        const Chunk x = load_floats(x_row, cols, col);
        const Chunk dy = with_gain(norm, cols, col, load(product, col));
        return dy * multiply(norm.narrow, x, inverse_of(x));
    });
    sweep(cols, [&](int col) {
        const Chunk x = load_floats(x_row, cols, col);
        const Chunk d_out = load(product, col);
        const float inverse = inverse_of(x);
        const Chunk y = multiply(norm.narrow, x, inverse);
        const Chunk dy = with_gain(norm, cols, col, d_out);
        Chunk dx = norm_gradient(norm.narrow, dy, y, dots(dy * y) / (float)norm.group, inverse);
        if (op.accumulate) {
            dx = load_floats(dx_row, cols, col) + dx;
        }
        store_floats(dx_row, cols, col, dx);
        if (part != nullptr) {
            store_floats(part, cols, col, load_floats(part, cols, col) + d_out * y);
        }
    });
}

// With `parts`, block b takes every gridDim.x-th row, and sums the gain's gradient in its part b.
ROW_KERNEL norm_backward_kernel(const NormBackward op, float *parts) {
    float *part = parts != nullptr ? parts + blockIdx.x * op.x.cols : nullptr;
    if (part != nullptr) {
        sweep(op.x.cols, [&](int col) { store_floats(part, op.x.cols, col, {}); });
    }
    for (int64_t row = blockIdx.x; row < op.x.rows; row += gridDim.x) {
        norm_backward_row(op, row, part);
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
    launch_rows(add_parts_kernel, backend, ceil_div(cols, CHUNK), count, parts, count, cols, total);
}

void cuda_norm_backward(Backend *backend, const NormBackward *op, float *parts,
                        int64_t part_floats) {
    const int64_t cols = op->x.cols;
    if (op->d_gain == nullptr) {
        launch_rows(norm_backward_kernel, backend, op->x.rows, cols, *op, (float *)nullptr);
        return;
    }
    const int64_t count = min_i64(min_i64(op->x.rows, MAX_GAIN_PARTS), part_floats / cols);
    launch_rows(norm_backward_kernel, backend, count, cols, *op, parts);
    cuda_add_parts(backend, parts, count, cols, op->d_gain);
}

// How the head that holds a column is treated. Past the last head, nothing is done.
DEVICE HeadRun run_at(const HeadLayout &layout, int col) {
    HeadRun found = {};
    int first = 0;
#pragma unroll
    for (int i = 0; i < MAX_HEAD_RUNS; i++) {
        const int end = first + (int)(layout.runs[i].heads * layout.head_width);
        found = first <= col && col < end ? layout.runs[i] : found;
        first = end;
    }
    return found;
}

// Turns a chunk by this row's angles if `wanted`: forwards for a direction of 1, and back for -1.
// The other half of each pair is in another lane, so the whole warp must call this.
DEVICE Chunk rope(const HeadLayout &layout, bool wanted, float direction, int col,
                  const Chunk &own) {
    if (!__any_sync(ALL_LANES, wanted)) {
        return own;
    }
    const int half = (int)layout.head_width / 2;
    const Chunk other =
        chunk_of([&](int i) { return __shfl_xor_sync(ALL_LANES, own.at[i], half / CHUNK); });
    if (!wanted) {
        return own;
    }
    const float *angles = layout.rope + blockIdx.x % (unsigned)layout.length * layout.head_width;
    const Chunk cosines = load_floats(angles, half, col & (half - 1));
    // The second of a pair turns as a first one would the other way.
    const float sign = (col & half) == 0 ? direction : -direction;
    const Chunk sines = load_floats(angles + half, half, col & (half - 1)) * sign;
    return chunk_of(layout.narrow, [&](bool narrow, int i) {
        return rotate(narrow, own.at[i], other.at[i], cosines.at[i], sines.at[i]).first;
    });
}

ROW_KERNEL heads_forward_kernel(const HeadsForward op) {
    const HeadLayout &layout = op.layout;
    const int width = (int)layout.head_width;
    const Row product = row_of(op.product, blockIdx.x);
    const Row out = row_of(op.out, blockIdx.x);
    sweep(out.cols, [&](int col) {
        const HeadRun run = run_at(layout, col);
        Chunk values = load(product, col);
        const float inverse = inverse_rms(run_sum(values * values, width), width, GROUP_EPSILON);
        if (run.norm) {
            values = multiply(layout.narrow, values, inverse);
            if ((col & (width - 1)) == 0) {
                op.inverses[run_index(out.cols, width, col)] = inverse;
            }
        }
        store(out, col, rope(layout, run.rope, 1, col, values));
    });
}

void cuda_heads_forward(Backend *backend, const HeadsForward *op) {
    launch_rows(heads_forward_kernel, backend, op->out.rows, op->out.cols, *op);
}

// A rotation keeps dot products, so the norm's gradient can be taken before turning back.
ROW_KERNEL heads_backward_kernel(const HeadsBackward op) {
    const HeadLayout &layout = op.layout;
    const int width = (int)layout.head_width;
    const Row out = row_of(op.out, blockIdx.x);
    const Row gradient = row_of(op.gradient, blockIdx.x);
    sweep(gradient.cols, [&](int col) {
        const HeadRun run = run_at(layout, col);
        Chunk dy = load(gradient, col);
        const Chunk y = run.norm ? load(out, col) : Chunk{};
        const float mean_dy_y = run_sum(dy * y, width) / (float)width;
        if (run.norm) {
            const float inverse = op.inverses[run_index(gradient.cols, width, col)];
            dy = norm_gradient(layout.narrow, dy, y, mean_dy_y, inverse);
        }
        store(gradient, col, rope(layout, run.rope, -1, col, dy));
    });
}

void cuda_heads_backward(Backend *backend, const HeadsBackward *op) {
    launch_rows(heads_backward_kernel, backend, op->gradient.rows, op->gradient.cols, *op);
}
