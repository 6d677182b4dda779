// LayerNorm: the norm that also takes away the mean, and adds a bias.
#pragma once

#include "cpu/kernels/rows/norm.h"

enum { WELFORD_LANES = 32 };

// Two rows of sums for each share, which also serve the gains of heads.
static size_t layer_norm_shared_bytes(int64_t width) {
    return 2 * norm_shared_bytes(width);
}

ALWAYS_INLINE float pooled(const float lanes[WELFORD_LANES]) {
    Floats sums = {0};
    for (int lane = 0; lane < WELFORD_LANES; lane += VECTOR_LANES) {
        sums += *(const Floats *)(lanes + lane);
    }
    return sum_of_lanes(sums);
}

// Reads the row once. Each lane follows every 32nd value, and the lanes are pooled at the end.
static Moments moments_of(const float *x, int64_t count) {
    float means[WELFORD_LANES];
    float squares[WELFORD_LANES];
#pragma omp simd
    for (int lane = 0; lane < WELFORD_LANES; lane++) {
        const Moments start = moments_with((Moments){0, 0}, x[lane], 1);
        means[lane] = start.mean;
        squares[lane] = start.squares;
    }
    float seen = 1;
    for (int64_t first = WELFORD_LANES; first < count; first += WELFORD_LANES) {
        const float share = 1 / ++seen;
#pragma omp simd
        for (int lane = 0; lane < WELFORD_LANES; lane++) {
            const Moments next =
                moments_with((Moments){means[lane], squares[lane]}, x[first + lane], share);
            means[lane] = next.mean;
            squares[lane] = next.squares;
        }
    }
    const float mean = pooled(means) / WELFORD_LANES;
#pragma omp simd
    for (int lane = 0; lane < WELFORD_LANES; lane++) {
        squares[lane] = squares_about((Moments){means[lane], squares[lane]}, seen, mean);
    }
    return (Moments){mean, pooled(squares)};
}

// y = (x - mean) / deviation, where y may be x. Returns 1 / deviation.
ALWAYS_INLINE float standardize(bool narrow, float *y, const float *x, const Norm *norm) {
    const Moments moments = moments_of(x, norm->group);
    const float inverse = inverse_rms(moments.squares, norm->group, norm->epsilon);
#pragma omp simd
    for (int64_t i = 0; i < norm->group; i++) {
        y[i] = standardized(narrow, x[i], moments.mean, inverse);
    }
    return inverse;
}

ALWAYS_INLINE void layer_norm_row(bool narrow, const Worker *worker, const NormForward *op,
                                  int64_t token) {
    const Norm *norm = &op->norm;
    float *restrict values = row_buffer(worker, 0);
    load_row(values, &op->x, token);
    if (op->addend.data != NULL) {
        add_scaled(values, read_row(row_buffer(worker, 1), &op->addend, token), 1, norm->group);
    }
    store_row(&op->sum, token, values);
    standardize(narrow, values, values, norm);
#pragma omp simd
    for (int64_t i = 0; i < norm->group; i++) {
        values[i] =
            element_add(narrow, element_mul(narrow, values[i], norm->gain[i]), norm->bias[i]);
    }
    store_row(&op->out, token, values);
}

static void layer_norm_forward_task(const Worker *worker, const void *context, int64_t token) {
    const NormForward *op = context;
    SPECIALISED(layer_norm_row, op->norm.narrow, worker, op, token);
}

static void layer_norm_forward(Backend *backend, const NormForward *op) {
    run_rows(as_cpu(backend), layer_norm_forward_task, op, op->x.rows, op->x.cols);
}

// Adds the token's part to `share`: the gain's gradient, then the bias's.
ALWAYS_INLINE void layer_norm_backward_row(bool narrow, const Worker *worker,
                                           const NormBackward *op, int64_t token,
                                           float *restrict share) {
    const int64_t width = op->x.cols;
    float *restrict gradient = row_buffer(worker, 0);
    float *y = row_buffer(worker, 1);
    load_row(gradient, &op->product, token);
    const float inverse = standardize(narrow, y, read_row(y, &op->x, token), &op->norm);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) {
        share[i] += gradient[i] * y[i];
        share[width + i] += gradient[i];
        gradient[i] = element_mul(narrow, gradient[i], op->norm.gain[i]);
    }
    const float mean = dot(gradient, NULL, width) / (float)width;
    const float mean_dy_y = dot(gradient, y, width) / (float)width;
    for (int64_t i = 0; i < width; i++) {
        gradient[i] = layer_norm_gradient(narrow, gradient[i], y[i], mean, mean_dy_y, inverse);
    }
    if (op->accumulate) {
        add_scaled(tensor_row_data(&op->dx, token), gradient, 1, width);
    } else {
        store_row(&op->dx, token, gradient);
    }
}

static void layer_norm_backward_share(const Worker *worker, const void *context, int64_t share) {
    const GainShares *shares = context;
    const NormBackward *op = shares->op;
    float *sums = shares->sums + share * 2 * op->x.cols;
    fill(sums, 0, 2 * op->x.cols);
    const int64_t end = min_i64((share + 1) * shares->each, op->x.rows);
    for (int64_t token = share * shares->each; token < end; token++) {
        SPECIALISED(layer_norm_backward_row, op->norm.narrow, worker, op, token, sums);
    }
}

static void layer_norm_backward(Backend *backend, const NormBackward *op) {
    Cpu *cpu = as_cpu(backend);
    const int64_t width = op->x.cols;
    const GainShares shares = gain_shares(cpu, op, op->x.rows);
    run_rows(cpu, layer_norm_backward_share, &shares, shares.count, shares.each * width);
    add_rows(cpu, (RowSum){op->d_gain, shares.sums, shares.count, 2 * width, width});
    add_rows(cpu, (RowSum){op->d_bias, shares.sums + width, shares.count, 2 * width, width});
}
