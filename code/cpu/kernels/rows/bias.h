// The biases of linear layers.
#pragma once

#include "cpu/kernels/rows/norm.h"

ALWAYS_INLINE void add_bias_row(Style style, const Worker *worker, const AddBias *op,
                                int64_t token) {
    const int64_t width = op->out.cols;
    const float *bias = op->bias;
    const Row product = input_row(style.kept, row_buffer(worker, 0), &op->product, token);
    const Row out = output_row(style.kept, row_buffer(worker, 0), &op->out, token);
    EACH_REGISTER (i, 0, width) {
        write_lanes(out, i, read_lanes(product, i) + load_lanes(FORMAT_FP32, bias, i));
    }
    close_row(out, &op->out, token);
}

static void add_bias_task(const Worker *worker, const void *context, int64_t token) {
    const AddBias *op = context;
    WITH_STYLE(add_bias_row, false, is_bf16(&op->product) && is_bf16(&op->out), worker, op, token);
}

static void add_bias(Backend *backend, const AddBias *op) {
    run_rows(as_cpu(backend), add_bias_task, op, op->out.rows, op->out.cols);
}

ALWAYS_INLINE void bias_gradient_row(Style style, const Worker *worker, const Tensor *dy,
                                     int64_t token, float *sums) {
    const int64_t width = dy->cols;
    const Row row = input_row(style.kept, row_buffer(worker, 0), dy, token);
    EACH_REGISTER (i, 0, width) {
        *(Floats *)(sums + i) += read_lanes(row, i);
    }
}

static void bias_gradient_share(const Worker *worker, const void *context, int64_t share) {
    const GainShares *shares = context;
    const Tensor *dy = &((const BiasGradient *)shares->op)->dy;
    float *sums = shares->sums + share * dy->cols;
    fill(sums, 0, dy->cols);
    const int64_t end = min_i64((share + 1) * shares->each, dy->rows);
    for (int64_t token = share * shares->each; token < end; token++) {
        WITH_STYLE(bias_gradient_row, false, is_bf16(dy), worker, dy, token, sums);
    }
}

static void bias_gradient(Backend *backend, const BiasGradient *op) {
    Cpu *cpu = as_cpu(backend);
    const int64_t width = op->dy.cols;
    const GainShares shares = gain_shares(cpu, op, op->dy.rows);
    run_rows(cpu, bias_gradient_share, &shares, shares.count, shares.each * width);
    add_rows(cpu, (RowSum){op->d_bias, shares.sums, shares.count, width, width});
}
