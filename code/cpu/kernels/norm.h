// The residual stream's norm, and the group norm that other kernels build on.
#pragma once

#include "cpu/kernels/convert.h"

// A gain's gradient is summed over this many fixed shares of the tokens, and then over the shares.
enum { GAIN_SHARES = 64 };

static size_t norm_shared_bytes(int64_t width) {
    return GAIN_SHARES * (size_t)round_up(width, 64) * sizeof(float);
}

// y = x / rms(x), where y may be x. Returns 1 / rms(x).
ALWAYS_INLINE float normalize(bool narrow, float *y, const float *x, int64_t count, float epsilon) {
    const float inverse = inverse_rms(dot(x, x, count), count, epsilon);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        y[i] = element_mul(narrow, x[i], inverse);
    }
    return inverse;
}

// Turns the gradient of y into that of x.
ALWAYS_INLINE void normalize_gradient(bool narrow, float *restrict gradient,
                                      const float *restrict y, int64_t count, float inverse) {
    const float mean = dot(gradient, y, count) / (float)count;
    for (int64_t i = 0; i < count; i++) {
        gradient[i] = norm_gradient(narrow, gradient[i], y[i], mean, inverse);
    }
}

ALWAYS_INLINE void apply_gain(bool narrow, float *values, const float *gain, int64_t count) {
    if (gain == NULL) {
        return;
    }
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        values[i] = element_mul(narrow, values[i], gain[i]);
    }
}

ALWAYS_INLINE void norm_forward_row(bool narrow, const Cpu *cpu, const NormForward *op,
                                    int64_t token) {
    const int64_t width = op->x.cols;
    float *sum = row_buffer(cpu, 0);
    load_row(sum, &op->x, token);
    if (op->addend.data != NULL) {
        add_scaled(sum, read_row(row_buffer(cpu, 1), &op->addend, token), 1, width);
    }
    store_row(&op->sum, token, sum);
    for (int64_t first = 0; first < width; first += op->norm.group) {
        normalize(narrow, sum + first, sum + first, op->norm.group, op->norm.epsilon);
    }
    apply_gain(narrow, sum, op->norm.gain, width);
    store_row(&op->out, token, sum);
}

static void norm_forward(Backend *backend, const NormForward *op) {
    const Cpu *cpu = as_cpu(backend);
    PARALLEL_FOR (cpu, token, op->x.rows, ROWS_PER_TASK) {
        SPECIALISED(norm_forward_row, op->norm.narrow, cpu, op, token);
    }
}

ALWAYS_INLINE void norm_backward_row(bool narrow, const Cpu *cpu, const NormBackward *op,
                                     int64_t token, float *d_gain) {
    const Norm *norm = &op->norm;
    float *y = row_buffer(cpu, 1);
    const float *x = read_row(row_buffer(cpu, 2), &op->x, token);
    load_row(row_buffer(cpu, 0), &op->product, token);
    for (int64_t first = 0; first < op->x.cols; first += norm->group) {
        float *gradient = row_buffer(cpu, 0) + first;
        const float inverse = normalize(narrow, y, x + first, norm->group, norm->epsilon);
        for (int64_t i = 0; d_gain != NULL && i < norm->group; i++) {
            d_gain[first + i] += gradient[i] * y[i];
        }
        apply_gain(narrow, gradient, norm->gain != NULL ? norm->gain + first : NULL, norm->group);
        normalize_gradient(narrow, gradient, y, norm->group, inverse);
    }
    if (op->accumulate) {
        prefetch_ahead(&op->dx, token);
        add_scaled(tensor_row_data(&op->dx, token), row_buffer(cpu, 0), 1, op->x.cols);
    } else {
        store_row(&op->dx, token, row_buffer(cpu, 0));
    }
}

static void norm_backward(Backend *backend, const NormBackward *op) {
    const Cpu *cpu = as_cpu(backend);
    const int64_t tokens = op->x.rows;
    const int64_t width = op->x.cols;
    float *gain_shares = (float *)cpu->shared; // [GAIN_SHARES, width]
    PARALLEL_FOR (cpu, share, GAIN_SHARES, 1) {
        float *d_gain = op->d_gain != NULL ? gain_shares + share * width : NULL;
        if (d_gain != NULL) {
            fill(d_gain, 0, width);
        }
        const int64_t end = tokens * (share + 1) / GAIN_SHARES;
        for (int64_t token = tokens * share / GAIN_SHARES; token < end; token++) {
            SPECIALISED(norm_backward_row, op->norm.narrow, cpu, op, token, d_gain);
        }
    }
    for (int64_t share = 0; op->d_gain != NULL && share < GAIN_SHARES; share++) {
        add_scaled(op->d_gain, gain_shares + share * width, 1, width);
    }
}
