// The residual stream's norm, and the group norm that other kernels build on.
//
// A row is passed over twice: first for the sums of all its groups, and then to apply them. So no
// group waits for its own square root.
#pragma once

#include "cpu/kernels/vector/rows.h"

// A gain's or a bias's gradient is summed over this many fixed shares of the tokens, and then over
// the shares.
enum { GAIN_SHARES = FINE_TASKS };

static size_t norm_shared_bytes(int64_t width) {
    return GAIN_SHARES * (size_t)round_up(width, 64) * sizeof(float);
}

typedef struct {
    const void *op;
    float *sums;         // a row for each share
    int64_t count, each; // shares, and tokens in each but the last
} GainShares;

static GainShares gain_shares(const Cpu *cpu, const void *op, int64_t tokens) {
    const int64_t each = ceil_div(tokens, GAIN_SHARES);
    return (GainShares){op, (float *)cpu->shared, ceil_div(tokens, each), each};
}

// The gradient of x from that of y = x * inverse, given the group's mean of dy * y.
ALWAYS_INLINE Floats norm_gradient_lanes(bool narrow, Floats dy, Floats y, float mean,
                                         float inverse) {
    EACH_LANE (lane) {
        dy[lane] = norm_gradient(narrow, dy[lane], y[lane], mean, inverse);
    }
    return dy;
}

ALWAYS_INLINE Floats with_gain(bool narrow, Floats values, const float *gain, int64_t i) {
    if (gain == NULL) {
        return values;
    }
    return mul_lanes(narrow, values, load_lanes(FORMAT_FP32, gain, i));
}

ALWAYS_INLINE void norm_forward_row(Style style, const Worker *worker, const NormForward *op,
                                    int64_t token) {
    const Norm norm = op->norm;
    const int64_t width = op->x.cols;
    const bool adding = op->addend.data != NULL;
    const Row x = row_in_place(FORMAT_FP32, &op->x, token);
    const Row sum = row_in_place(FORMAT_FP32, &op->sum, token);
    const Row addend = adding ? input_row(style.kept, row_buffer(worker, 0), &op->addend, token)
                              : (Row){style.kept, NULL, NULL};
    float *out = row_buffer(worker, 1);
    float *inverses = row_buffer(worker, 2);
    for (int64_t first = 0, group = 0; first < width; first += norm.group, group++) {
        Floats squares = {0};
        EACH_REGISTER (i, first, norm.group) {
            Floats values = read_lanes(x, i);
            if (adding) {
                values += read_lanes(addend, i);
            }
            write_lanes(sum, i, values);
            squares = fused(values, values, squares);
        }
        inverses[group] = inverse_rms(sum_of_lanes(squares), norm.group, norm.epsilon);
    }
    for (int64_t first = 0, group = 0; first < width; first += norm.group, group++) {
        const Floats inverse = all_lanes(inverses[group]);
        EACH_REGISTER (i, first, norm.group) {
            const Floats y = mul_lanes(style.narrow, reread_lanes(sum, i), inverse);
            store_lanes(FORMAT_FP32, out, i, with_gain(style.narrow, y, norm.gain, i));
        }
    }
    store_row(&op->out, token, out);
}

static void norm_forward_task(const Worker *worker, const void *context, int64_t token) {
    const NormForward *op = context;
    WITH_STYLE(norm_forward_row, op->norm.narrow, is_bf16(&op->addend), worker, op, token);
}

static void norm_forward(Backend *backend, const NormForward *op) {
    run_rows(as_cpu(backend), norm_forward_task, op, op->x.rows, op->x.cols);
}

ALWAYS_INLINE void norm_backward_row(Style style, const Worker *worker, const NormBackward *op,
                                     int64_t token, float *d_gain) {
    const Norm norm = op->norm;
    const int64_t width = op->x.cols;
    const bool accumulate = op->accumulate;
    const Row x = row_in_place(FORMAT_FP32, &op->x, token);
    const Row dx = row_in_place(FORMAT_FP32, &op->dx, token);
    const Row d_out = input_row(style.kept, row_buffer(worker, 0), &op->product, token);
    float *inverses = row_buffer(worker, 1);
    float *means = row_buffer(worker, 2);
    for (int64_t first = 0, group = 0; first < width; first += norm.group, group++) {
        inverses[group] = inverse_rms(group_dot(x, x, first, norm.group), norm.group, norm.epsilon);
    }
    for (int64_t first = 0, group = 0; first < width; first += norm.group, group++) {
        const Floats inverse = all_lanes(inverses[group]);
        Floats sums = {0};
        EACH_REGISTER (i, first, norm.group) {
            const Floats y = mul_lanes(style.narrow, reread_lanes(x, i), inverse);
            const Floats gradient = read_lanes(d_out, i);
            if (d_gain != NULL) {
                *(Floats *)(d_gain + i) += gradient * y;
            }
            sums = fused(with_gain(style.narrow, gradient, norm.gain, i), y, sums);
        }
        means[group] = sum_of_lanes(sums) / (float)norm.group;
    }
    for (int64_t first = 0, group = 0; first < width; first += norm.group, group++) {
        const float inverse = inverses[group];
        const float mean = means[group];
        EACH_REGISTER (i, first, norm.group) {
            const Floats y = mul_lanes(style.narrow, reread_lanes(x, i), all_lanes(inverse));
            const Floats dy = with_gain(style.narrow, reread_lanes(d_out, i), norm.gain, i);
            Floats gradient = norm_gradient_lanes(style.narrow, dy, y, mean, inverse);
            if (accumulate) {
                gradient += reread_lanes(dx, i);
            }
            write_lanes(dx, i, gradient);
        }
    }
}

static void norm_backward_share(const Worker *worker, const void *context, int64_t share) {
    const GainShares *shares = context;
    const NormBackward *op = shares->op;
    float *d_gain = op->d_gain != NULL ? shares->sums + share * op->x.cols : NULL;
    if (d_gain != NULL) {
        fill(d_gain, 0, op->x.cols);
    }
    const int64_t end = min_i64((share + 1) * shares->each, op->x.rows);
    for (int64_t token = share * shares->each; token < end; token++) {
        WITH_STYLE(norm_backward_row, op->norm.narrow, is_bf16(&op->product), worker, op, token,
                   d_gain);
    }
}

static void norm_backward(Backend *backend, const NormBackward *op) {
    Cpu *cpu = as_cpu(backend);
    const int64_t width = op->x.cols;
    const GainShares shares = gain_shares(cpu, op, op->x.rows);
    run_rows(cpu, norm_backward_share, &shares, shares.count, shares.each * width);
    add_rows(cpu, (RowSum){op->d_gain, shares.sums, shares.count, width, width});
}
