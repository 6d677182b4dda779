// tscale's combine, and the activations of feed-forward blocks.
#include "cuda/row_block.cuh"

// The chunk whose value i is the given one's value i ^ way, for a way below 4.
DEVICE Chunk exchanged(const Chunk &chunk, int way) {
    const Chunk half = chunk_of([&](int i) { return way & 1 ? chunk.at[i ^ 1] : chunk.at[i]; });
    return chunk_of([&](int i) { return way & 2 ? half.at[i ^ 2] : half.at[i]; });
}

ROW_KERNEL combine_forward_kernel(const CombineForward op) {
    const Row gate = row_of(op.gate, blockIdx.x);
    const Row attended = row_of(op.attended, blockIdx.x);
    write_row(op.out, [&](int col, bool) {
        const int group = col / GROUP_WIDTH;
        const int source = group / COMBINE_WAYS * GROUP_WIDTH + col % GROUP_WIDTH;
        const Chunk gates = exchanged(load(gate, source), group % COMBINE_WAYS);
        return multiply(op.narrow, gates, load(attended, source));
    });
}

void cuda_combine_forward(Backend *backend, const CombineForward *op) {
    launch_rows(combine_forward_kernel, backend, op->out.rows, op->out.cols, *op);
}

DEVICE Chunk multiply_add(bool narrow, const Chunk &a, const Chunk &b, const Chunk &sum) {
    return chunk_of(narrow, [&](bool n, int i) {
        return element_add(n, sum.at[i], element_mul(n, a.at[i], b.at[i]));
    });
}

ROW_KERNEL combine_backward_kernel(const CombineBackward op) {
    const Row product = row_of(op.product, blockIdx.x);
    sweep(op.gate.cols, [&](int col) {
        const Chunk gate = load(row_of(op.gate, blockIdx.x), col);
        const Chunk attended = load(row_of(op.attended, blockIdx.x), col);
        const int first = col / GROUP_WIDTH * COMBINE_WAYS * GROUP_WIDTH + col % GROUP_WIDTH;
        Chunk d_gate = {};
        Chunk d_attended = {};
#pragma unroll 1
        for (int way = 0; way < COMBINE_WAYS; way++) {
            const Chunk dy = load(product, first + way * GROUP_WIDTH);
            d_gate = multiply_add(op.narrow, exchanged(dy, way), exchanged(attended, way), d_gate);
            d_attended = multiply_add(op.narrow, dy, exchanged(gate, way), d_attended);
        }
        store(row_of(op.d_gate, blockIdx.x), col, d_gate);
        store(row_of(op.d_attended, blockIdx.x), col, d_attended);
    });
}

void cuda_combine_backward(Backend *backend, const CombineBackward *op) {
    launch_rows(combine_backward_kernel, backend, op->gate.rows, op->gate.cols, *op);
}

ROW_KERNEL norm_relu_forward_kernel(const ActivationForward op) {
    const Row product = row_of(op.product, blockIdx.x);
    const Row hidden = row_of(op.hidden, blockIdx.x);
    write_row(op.out, [&](int col, bool last) {
        const Chunk x = load(product, col);
        const float inverse = inverse_rms(run_sum(x * x, GROUP_WIDTH), GROUP_WIDTH, GROUP_EPSILON);
        const Chunk y = multiply(op.narrow, x, inverse);
        if (last) {
            store(hidden, col, y);
            if (col % GROUP_WIDTH == 0 && col < hidden.cols) {
                op.inverses[run_index(hidden.cols, GROUP_WIDTH, col)] = inverse;
            }
        }
        return chunk_of([&](int i) { return relu(y.at[i]); });
    });
}

ROW_KERNEL norm_relu_backward_kernel(const ActivationBackward op) {
    const Row product = row_of(op.product, blockIdx.x);
    const Row hidden = row_of(op.hidden, blockIdx.x);
    const Row gradient = row_of(op.gradient, blockIdx.x);
    sweep(hidden.cols, [&](int col) {
        const Chunk y = load(hidden, col);
        const Chunk d_out = load(product, col);
        const Chunk dy = chunk_of([&](int i) { return y.at[i] > 0 ? d_out.at[i] : 0; });
        const float mean_dy_y = run_sum(dy * y, GROUP_WIDTH) / GROUP_WIDTH;
        if (col < hidden.cols) {
            const float inverse = op.inverses[run_index(hidden.cols, GROUP_WIDTH, col)];
            store(gradient, col, norm_gradient(op.narrow, dy, y, mean_dy_y, inverse));
        }
    });
}

ROW_KERNEL swiglu_forward_kernel(const ActivationForward op) {
    const int width = (int)op.out.cols;
    const Row product = row_of(op.product, blockIdx.x);
    const Row hidden = row_of(op.hidden, blockIdx.x);
    write_row(op.out, [&](int col, bool last) {
        if (col >= width) {
            return Chunk{};
        }
        const Chunk gate = load(product, col);
        const Chunk up = load(product, width + col);
        if (last) {
            store(hidden, col, gate);
            store(hidden, width + col, up);
        }
        return chunk_of(op.narrow, [&](bool n, int i) { return swiglu(n, gate.at[i], up.at[i]); });
    });
}

ROW_KERNEL swiglu_backward_kernel(const ActivationBackward op) {
    const int width = (int)op.product.cols;
    const Row product = row_of(op.product, blockIdx.x);
    const Row hidden = row_of(op.hidden, blockIdx.x);
    const Row gradient = row_of(op.gradient, blockIdx.x);
    sweep(width, [&](int col) {
        if (col >= width) {
            return;
        }
        const Chunk dy = load(product, col);
        const Chunk gate = load(hidden, col);
        const Chunk up = load(hidden, width + col);
        Chunk d_up;
        const Chunk d_gate = chunk_of(op.narrow, [&](bool narrow, int i) {
            const Pair both = swiglu_gradient(narrow, dy.at[i], gate.at[i], up.at[i]);
            d_up.at[i] = both.second;
            return both.first;
        });
        store(gradient, col, d_gate);
        store(gradient, width + col, d_up);
    });
}

void cuda_activation_forward(Backend *backend, const ActivationForward *op) {
    const bool is_swiglu = op->kind == ACTIVATION_SWIGLU;
    launch_rows(is_swiglu ? swiglu_forward_kernel : norm_relu_forward_kernel, backend, op->out.rows,
                op->out.cols, *op);
}

void cuda_activation_backward(Backend *backend, const ActivationBackward *op) {
    const bool is_swiglu = op->kind == ACTIVATION_SWIGLU;
    launch_rows(is_swiglu ? swiglu_backward_kernel : norm_relu_backward_kernel, backend,
                op->product.rows, op->product.cols, *op);
}
