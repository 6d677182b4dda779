// tscale's gate.
#pragma once

#include "cpu/kernels/rows/norm.h"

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

// Each head's 1/rms, all at once so that none waits for its square root.
ALWAYS_INLINE const float *gate_inverses(const Worker *worker, Row gate, int64_t width) {
    float *inverses = row_buffer(worker, 3);
    for (int64_t first = 0; first < width; first += GROUP_WIDTH) {
        inverses[first / GROUP_WIDTH] =
            inverse_rms(group_dot(gate, gate, first, GROUP_WIDTH), GROUP_WIDTH, GROUP_EPSILON);
    }
    return inverses;
}

ALWAYS_INLINE Floats normalised_gates(Style style, Row gate, const float *inverses, int64_t i) {
    return mul_lanes(style.narrow, reread_lanes(gate, i),
                     all_lanes(inverses[(uint64_t)i / GROUP_WIDTH]));
}

ALWAYS_INLINE void combine_forward_row(Style style, const Worker *worker, const CombineForward *op,
                                       int64_t token) {
    const int64_t width = op->gate.cols;
    const Row gate = input_row(style.kept, row_buffer(worker, 0), &op->gate, token);
    const Row attended = input_row(style.kept, row_buffer(worker, 1), &op->attended, token);
    float *out = row_buffer(worker, 2);
    const float *inverses = gate_inverses(worker, gate, width);
    EACH_REGISTER (i, 0, width) {
        const Floats gates = normalised_gates(style, gate, inverses, i);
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
    const float *inverses = gate_inverses(worker, gate, width);
    for (int64_t first = 0; first < width; first += GROUP_WIDTH) {
        float d_normalised[GROUP_WIDTH];
        Floats dots = {0};
        EACH_REGISTER (i, first, GROUP_WIDTH) {
            const Floats gates = normalised_gates(style, gate, inverses, i);
            const Floats values = read_lanes(attended, i);
            Floats d_gates = {0};
            Floats d_values = {0};
            UNROLLED
            for (int way = 0; way < COMBINE_WAYS; way++) {
                const Floats gradient = read_lanes(d_out, combined_at(i, way));
                d_values += mul_lanes(style.narrow, gradient, swizzled(gates, way));
                d_gates += swizzled(mul_lanes(style.narrow, gradient, values), way);
            }
            store_lanes(FORMAT_FP32, d_normalised, i - first, d_gates);
            dots = fused(d_gates, gates, dots);
            write_lanes(d_attended, i, d_values);
        }
        const float mean = sum_of_lanes(dots) / GROUP_WIDTH;
        EACH_REGISTER (i, first, GROUP_WIDTH) {
            write_lanes(d_gate, i,
                        norm_gradient_lanes(style.narrow,
                                            load_lanes(FORMAT_FP32, d_normalised, i - first),
                                            normalised_gates(style, gate, inverses, i), mean,
                                            inverses[first / GROUP_WIDTH]));
        }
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
