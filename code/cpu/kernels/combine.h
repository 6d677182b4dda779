// tscale's gate.
#pragma once

#include "cpu/kernels/rows.h"

// Lane z of the result is lane z ^ way.
ALWAYS_INLINE Floats swizzled(Floats lanes, int way) {
    Floats turned = {0};
    UNROLLED
    for (int lane = 0; lane < VECTOR_LANES; lane++) {
        turned[lane] = lanes[lane ^ way];
    }
    return turned;
}

// Where column `i` of the gate goes in the output.
ALWAYS_INLINE int64_t combined_at(int64_t i, int64_t way) {
    return (i & -GROUP_WIDTH) * COMBINE_WAYS + way * GROUP_WIDTH + (i & (GROUP_WIDTH - 1));
}

ALWAYS_INLINE void combine_forward_row(Style style, const Worker *worker, const CombineForward *op,
                                       int64_t token) {
    const int64_t width = op->gate.cols;
    const Row gate = input_row(style.kept, row_buffer(worker, 0), &op->gate, token);
    const Row attended = input_row(style.kept, row_buffer(worker, 1), &op->attended, token);
    float *out = row_buffer(worker, 2);
    EACH_REGISTER (i, 0, width) {
        const Floats gates = read_lanes(gate, i);
        const Floats values = read_lanes(attended, i);
        UNROLLED
        for (int way = 0; way < COMBINE_WAYS; way++) {
            store_lanes(FORMAT_FP32, out, combined_at(i, way),
                        mul_lanes(style.narrow, swizzled(gates, way), values));
        }
    }
    store_row(&op->out, token, out);
}

static void combine_forward_task(const Worker *worker, const void *context, int64_t token) {
    const CombineForward *op = context;
    const bool all_bf16 = is_bf16(&op->gate) && is_bf16(&op->attended);
    WITH_STYLE(combine_forward_row, op->narrow, all_bf16, worker, op, token);
}

static void combine_forward(Backend *backend, const CombineForward *op) {
    run_rows(as_cpu(backend), combine_forward_task, op, op->out.rows, op->out.cols);
}

ALWAYS_INLINE void combine_backward_row(Style style, const Worker *worker,
                                        const CombineBackward *op, int64_t token) {
    const int64_t width = op->gate.cols;
    const Row gate = input_row(style.kept, row_buffer(worker, 0), &op->gate, token);
    const Row attended = input_row(style.kept, row_buffer(worker, 1), &op->attended, token);
    const Row d_out = input_row(style.kept, row_buffer(worker, 2), &op->product, token);
    const Row d_gate = output_row(style.kept, row_buffer(worker, 0), &op->d_gate, token);
    const Row d_attended = output_row(style.kept, row_buffer(worker, 1), &op->d_attended, token);
    EACH_REGISTER (i, 0, width) {
        const Floats gates = read_lanes(gate, i);
        const Floats values = read_lanes(attended, i);
        Floats d_gates = {0};
        Floats d_values = {0};
        UNROLLED
        for (int way = 0; way < COMBINE_WAYS; way++) {
            const Floats gradient = read_lanes(d_out, combined_at(i, way));
            d_values += mul_lanes(style.narrow, gradient, swizzled(gates, way));
            d_gates += swizzled(mul_lanes(style.narrow, gradient, values), way);
        }
        write_lanes(d_gate, i, d_gates);
        write_lanes(d_attended, i, d_values);
    }
    close_row(d_gate, &op->d_gate, token);
    close_row(d_attended, &op->d_attended, token);
}

static void combine_backward_task(const Worker *worker, const void *context, int64_t token) {
    const CombineBackward *op = context;
    const bool all_bf16 = is_bf16(&op->gate) && is_bf16(&op->attended) && is_bf16(&op->product) &&
                          is_bf16(&op->d_gate) && is_bf16(&op->d_attended);
    WITH_STYLE(combine_backward_row, op->narrow, all_bf16, worker, op, token);
}

static void combine_backward(Backend *backend, const CombineBackward *op) {
    run_rows(as_cpu(backend), combine_backward_task, op, op->gate.rows, op->gate.cols);
}
