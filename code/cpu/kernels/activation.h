// The middle of a feed-forward block.
#pragma once

#include "cpu/kernels/norm.h"

ALWAYS_INLINE void activation_forward_row(bool narrow, const Cpu *cpu, const ActivationForward *op,
                                          int64_t token) {
    const int64_t width = op->out.cols;
    float *restrict hidden = row_buffer(cpu, 0);
    float *restrict out = row_buffer(cpu, 1);
    load_row(hidden, &op->product, token);
    if (op->kind == ACTIVATION_SWIGLU) {
        for (int64_t i = 0; i < width; i++) {
            out[i] = swiglu(narrow, hidden[i], hidden[width + i]);
        }
    } else {
        for (int64_t first = 0; first < width; first += GROUP_WIDTH) {
            op->inverses[(token * width + first) / GROUP_WIDTH] =
                normalize(narrow, hidden + first, hidden + first, GROUP_WIDTH, GROUP_EPSILON);
        }
        for (int64_t i = 0; i < width; i++) {
            out[i] = relu(hidden[i]);
        }
    }
    store_row(&op->hidden, token, hidden);
    store_row(&op->out, token, out);
}

static void activation_forward(Backend *backend, const ActivationForward *op) {
    const Cpu *cpu = as_cpu(backend);
    PARALLEL_FOR (cpu, token, op->out.rows, ROWS_PER_TASK) {
        SPECIALISED(activation_forward_row, op->narrow, cpu, op, token);
    }
}

ALWAYS_INLINE void activation_backward_row(bool narrow, const Cpu *cpu,
                                           const ActivationBackward *op, int64_t token) {
    const int64_t width = op->product.cols;
    const float *restrict hidden = read_row(row_buffer(cpu, 1), &op->hidden, token);
    float *restrict gradient = row_buffer(cpu, 0);
    load_row(gradient, &op->product, token);
    if (op->kind == ACTIVATION_SWIGLU) {
#pragma omp simd
        for (int64_t i = 0; i < width; i++) {
            const Pair both = swiglu_gradient(narrow, gradient[i], hidden[i], hidden[width + i]);
            gradient[i] = both.first;
            gradient[width + i] = both.second;
        }
    } else {
        for (int64_t i = 0; i < width; i++) {
            gradient[i] = hidden[i] > 0 ? gradient[i] : 0;
        }
        for (int64_t first = 0; first < width; first += GROUP_WIDTH) {
            normalize_gradient(narrow, gradient + first, hidden + first, GROUP_WIDTH,
                               op->inverses[(token * width + first) / GROUP_WIDTH]);
        }
    }
    store_row(&op->gradient, token, gradient);
}

static void activation_backward(Backend *backend, const ActivationBackward *op) {
    const Cpu *cpu = as_cpu(backend);
    PARALLEL_FOR (cpu, token, op->gradient.rows, ROWS_PER_TASK) {
        SPECIALISED(activation_backward_row, op->narrow, cpu, op, token);
    }
}
