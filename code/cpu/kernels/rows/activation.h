// The middle of a feed-forward block.
#pragma once

#include "cpu/kernels/rows/norm.h"

ALWAYS_INLINE Gate gate_for(ActivationKind kind, float x) {
    return kind == ACTIVATION_SWIGLU ? gate_of(x) : gelu_gate(x, sigmoid(gelu_argument(x)));
}

// `kind` is a constant. A plain GELU is a GEGLU whose values are ones.
ALWAYS_INLINE void glu_row(ActivationKind kind, bool narrow, Row product, Row hidden, float *out,
                           int64_t width) {
    const bool has_values = kind != ACTIVATION_GELU;
    EACH_REGISTER (i, 0, width) {
        Floats gates = read_lanes(product, i);
        const Floats values = has_values ? read_lanes(product, width + i) : all_lanes(1);
        if (hidden.data != product.data) {
            write_lanes(hidden, i, gates);
            if (has_values) {
                write_lanes(hidden, width + i, values);
            }
        }
        EACH_LANE (lane) {
            gates[lane] = glu(narrow, gate_for(kind, gates[lane]), values[lane]);
        }
        store_lanes(FORMAT_FP32, out, i, gates);
    }
}

ALWAYS_INLINE void norm_relu_row(bool narrow, Row product, Row hidden, float *out, int64_t width,
                                 float *inverses) {
    for (int64_t group = 0; group < width / GROUP_WIDTH; group++) {
        const float squares = group_dot(product, product, group * GROUP_WIDTH, GROUP_WIDTH);
        inverses[group] = inverse_rms(squares, GROUP_WIDTH, GROUP_EPSILON);
    }
    EACH_REGISTER (i, 0, width) {
        Floats values =
            mul_lanes(narrow, reread_lanes(product, i), all_lanes(inverses[i / GROUP_WIDTH]));
        write_lanes(hidden, i, values);
        EACH_LANE (lane) {
            values[lane] = relu(values[lane]);
        }
        store_lanes(FORMAT_FP32, out, i, values);
    }
}

ALWAYS_INLINE void activation_forward_row(Style style, const Worker *worker,
                                          const ActivationForward *op, int64_t token) {
    const int64_t width = op->out.cols;
    const Row product = input_row(style.kept, row_buffer(worker, 0), &op->product, token);
    const Row hidden = output_row(style.kept, row_buffer(worker, 0), &op->hidden, token);
    float *out = row_buffer(worker, 1);
    if (op->kind == ACTIVATION_SWIGLU) {
        glu_row(ACTIVATION_SWIGLU, style.narrow, product, hidden, out, width);
    } else if (op->kind == ACTIVATION_GEGLU) {
        glu_row(ACTIVATION_GEGLU, style.narrow, product, hidden, out, width);
    } else if (op->kind == ACTIVATION_GELU) {
        glu_row(ACTIVATION_GELU, style.narrow, product, hidden, out, width);
    } else {
        norm_relu_row(style.narrow, product, hidden, out, width,
                      op->inverses + token * width / GROUP_WIDTH);
    }
    close_row(hidden, &op->hidden, token);
    store_row(&op->out, token, out);
}

static void activation_forward_task(const Worker *worker, const void *context, int64_t token) {
    const ActivationForward *op = context;
    const bool all_bf16 = is_bf16(&op->product) && is_bf16(&op->hidden);
    WITH_STYLE(activation_forward_row, op->narrow, all_bf16, worker, op, token);
}

static void activation_forward(Backend *backend, const ActivationForward *op) {
    run_rows(as_cpu(backend), activation_forward_task, op, op->out.rows, op->out.cols);
}

ALWAYS_INLINE void glu_backward_row(ActivationKind kind, bool narrow, Row d_out, Row hidden,
                                    Row gradient, int64_t width) {
    const bool has_values = kind != ACTIVATION_GELU;
    EACH_REGISTER (i, 0, width) {
        const Floats dy = read_lanes(d_out, i);
        Floats gates = read_lanes(hidden, i);
        Floats values = has_values ? read_lanes(hidden, width + i) : all_lanes(1);
        EACH_LANE (lane) {
            const Gate gate = gate_for(kind, gates[lane]);
            const float slope = kind == ACTIVATION_SWIGLU ? silu_slope(gate) : gelu_slope(gate);
            const Pair both = glu_gradient(narrow, dy[lane], gate, slope, values[lane]);
            gates[lane] = both.first;
            values[lane] = both.second;
        }
        write_lanes(gradient, i, gates);
        if (has_values) {
            write_lanes(gradient, width + i, values);
        }
    }
}

ALWAYS_INLINE Floats relu_gradient(Floats dy, Floats y) {
    return (Floats)((Integers)dy & (y > 0));
}

ALWAYS_INLINE void norm_relu_backward_row(bool narrow, Row d_out, Row hidden, Row gradient,
                                          int64_t width, const float *inverses) {
    for (int64_t first = 0; first < width; first += GROUP_WIDTH) {
        Floats sums = {0};
        EACH_REGISTER (i, first, GROUP_WIDTH) {
            const Floats y = read_lanes(hidden, i);
            sums = fused(relu_gradient(read_lanes(d_out, i), y), y, sums);
        }
        const float mean = sum_of_lanes(sums) / GROUP_WIDTH;
        const float inverse = inverses[first / GROUP_WIDTH];
        EACH_REGISTER (i, first, GROUP_WIDTH) {
            const Floats y = reread_lanes(hidden, i);
            const Floats dy = relu_gradient(reread_lanes(d_out, i), y);
            write_lanes(gradient, i, norm_gradient_lanes(narrow, dy, y, mean, inverse));
        }
    }
}

ALWAYS_INLINE void activation_backward_row(Style style, const Worker *worker,
                                           const ActivationBackward *op, int64_t token) {
    const int64_t width = op->product.cols;
    const Row d_out = input_row(style.kept, row_buffer(worker, 0), &op->product, token);
    const Row hidden = input_row(style.kept, row_buffer(worker, 1), &op->hidden, token);
    const Row gradient = output_row(style.kept, row_buffer(worker, 0), &op->gradient, token);
    if (op->kind == ACTIVATION_SWIGLU) {
        glu_backward_row(ACTIVATION_SWIGLU, style.narrow, d_out, hidden, gradient, width);
    } else if (op->kind == ACTIVATION_GEGLU) {
        glu_backward_row(ACTIVATION_GEGLU, style.narrow, d_out, hidden, gradient, width);
    } else if (op->kind == ACTIVATION_GELU) {
        glu_backward_row(ACTIVATION_GELU, style.narrow, d_out, hidden, gradient, width);
    } else {
        norm_relu_backward_row(style.narrow, d_out, hidden, gradient, width,
                               op->inverses + token * width / GROUP_WIDTH);
    }
    close_row(gradient, &op->gradient, token);
}

static void activation_backward_task(const Worker *worker, const void *context, int64_t token) {
    const ActivationBackward *op = context;
    const bool all_bf16 = is_bf16(&op->product) && is_bf16(&op->hidden) && is_bf16(&op->gradient);
    WITH_STYLE(activation_backward_row, op->narrow, all_bf16, worker, op, token);
}

static void activation_backward(Backend *backend, const ActivationBackward *op) {
    run_rows(as_cpu(backend), activation_backward_task, op, op->gradient.rows, op->gradient.cols);
}
