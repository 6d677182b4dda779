// The norms, gains and rotations of attention heads.
#pragma once

#include "cpu/kernels/rows/norm.h"

// A register of a head's first half, and the one of its second that RoPE pairs it with.
typedef struct {
    Floats first, second;
} Partners;

// `angles` starts at the partners' own cosines. `direction` is 1 to turn, and -1 to turn back.
ALWAYS_INLINE Partners rotate_lanes(bool narrow, Partners partners, const float *angles,
                                    int64_t half, float direction) {
    const Floats cosines = load_lanes(FORMAT_FP32, angles, 0);
    const Floats sines = load_lanes(FORMAT_FP32, angles, half) * direction;
    Floats first = partners.first;
    Floats second = partners.second;
    EACH_LANE (lane) {
        const Pair turned = rotate(narrow, first[lane], second[lane], cosines[lane], sines[lane]);
        first[lane] = turned.first;
        second[lane] = turned.second;
    }
    return (Partners){first, second};
}

static inline const float *angles_of(const HeadLayout *layout, int64_t token) {
    return layout->rope == NULL ? NULL : layout->rope + token % layout->length * layout->head_width;
}

// Loops over the heads of a row, with the run of each.
// NOLINTBEGIN(bugprone-macro-parentheses): both are being declared
#define EACH_HEAD(layout, run, head)                                                               \
    for (int64_t run = 0, head = 0; run < MAX_HEAD_RUNS; run++)                                    \
        for (const int64_t end = head + (layout).runs[run].heads; head < end; head++)
// NOLINTEND(bugprone-macro-parentheses)

ALWAYS_INLINE Partners with_gains(bool narrow, Partners partners, const float *gain, int64_t half) {
    return (Partners){mul_lanes(narrow, partners.first, load_lanes(FORMAT_FP32, gain, 0)),
                      mul_lanes(narrow, partners.second, load_lanes(FORMAT_FP32, gain, half))};
}

// The heads of a row that have a gain, once their inverses are known.
ALWAYS_INLINE void gained_forward_row(Style style, const Worker *worker, const HeadsForward *op,
                                      int64_t token, Row in, Row out) {
    const int64_t width = op->layout.head_width;
    const int64_t half = width / 2;
    const float *inverses = op->inverses + token * (op->out.cols / width);
    const float *angles = angles_of(&op->layout, token);
    const bool keeps = op->normed.data != NULL;
    const Row normed = keeps ? output_row(style.kept, row_buffer(worker, 1), &op->normed, token)
                             : (Row){style.kept, NULL, NULL};
    EACH_HEAD (op->layout, run, head) {
        const HeadRun own = op->layout.runs[run];
        if (own.gain == NULL) {
            continue;
        }
        const Floats inverse = all_lanes(inverses[head]);
        EACH_REGISTER (z, 0, half) {
            const int64_t i = head * width + z;
            Partners values = {mul_lanes(style.narrow, reread_lanes(in, i), inverse),
                               mul_lanes(style.narrow, reread_lanes(in, i + half), inverse)};
            if (keeps) {
                write_lanes(normed, i, values.first);
                write_lanes(normed, i + half, values.second);
            }
            values = with_gains(style.narrow, values, own.gain + z, half);
            if (own.rope) {
                values = rotate_lanes(style.narrow, values, angles + z, half, 1);
            }
            write_lanes(out, i, values.first);
            write_lanes(out, i + half, values.second);
        }
    }
    if (keeps) {
        close_row(normed, &op->normed, token);
    }
}

ALWAYS_INLINE void heads_forward_row(Style style, const Worker *worker, const HeadsForward *op,
                                     int64_t token) {
    const HeadLayout layout = op->layout;
    const int64_t width = layout.head_width;
    const int64_t half = width / 2;
    const int64_t first_head = token * (op->out.cols / width); // in `inverses`
    const float *angles = angles_of(&layout, token);
    const Row in = input_row(style.kept, row_buffer(worker, 0), &op->product, token);
    const Row out = output_row(style.kept, row_buffer(worker, 0), &op->out, token);
    EACH_HEAD (layout, run, head) {
        if (layout.runs[run].norm) {
            op->inverses[first_head + head] =
                inverse_rms(group_dot(in, in, head * width, width), width, layout.epsilon);
        }
    }
    if (layout.runs[0].gain != NULL) {
        gained_forward_row(style, worker, op, token, in, out);
    }
    EACH_HEAD (layout, run, head) {
        const HeadRun own = layout.runs[run];
        const Floats inverse = all_lanes(own.norm ? op->inverses[first_head + head] : 1);
        if (own.gain != NULL || (!own.norm && !own.rope && in.data == out.data)) {
            continue;
        }
        EACH_REGISTER (i, head * width, half) {
            Partners values = {reread_lanes(in, i), reread_lanes(in, i + half)};
            if (own.norm) {
                values.first = mul_lanes(style.narrow, values.first, inverse);
                values.second = mul_lanes(style.narrow, values.second, inverse);
            }
            if (own.rope) {
                values = rotate_lanes(style.narrow, values, angles + i - head * width, half, 1);
            }
            write_lanes(out, i, values.first);
            write_lanes(out, i + half, values.second);
        }
    }
    close_row(out, &op->out, token);
}

static void heads_forward_task(const Worker *worker, const void *context, int64_t token) {
    const HeadsForward *op = context;
    const bool all_bf16 = is_bf16(&op->product) && is_bf16(&op->out) && is_bf16(&op->normed);
    WITH_STYLE(heads_forward_row, op->layout.narrow, all_bf16, worker, op, token);
}

static void heads_forward(Backend *backend, const HeadsForward *op) {
    run_rows(as_cpu(backend), heads_forward_task, op, op->out.rows, op->out.cols);
}

// The heads of a row that have a gain. Adds to `sums`, a head's width for each trained run.
ALWAYS_INLINE void gained_backward_row(Style style, const Worker *worker, const HeadsBackward *op,
                                       int64_t token, Row gradient, float *sums) {
    const int64_t width = op->layout.head_width;
    const int64_t half = width / 2;
    const float *inverses = op->inverses + token * (op->out.cols / width);
    const float *angles = angles_of(&op->layout, token);
    const Row normed = input_row(style.kept, row_buffer(worker, 1), &op->normed, token);
    float *d_normed = row_buffer(worker, 2); // of one head
    EACH_HEAD (op->layout, run, head) {
        const HeadRun own = op->layout.runs[run];
        if (own.gain == NULL) {
            continue;
        }
        const int64_t first = head * width;
        Floats dots = {0};
        EACH_REGISTER (z, 0, half) {
            const int64_t i = first + z;
            const Partners y = {read_lanes(normed, i), read_lanes(normed, i + half)};
            Partners dy = {read_lanes(gradient, i), read_lanes(gradient, i + half)};
            if (own.rope) {
                dy = rotate_lanes(style.narrow, dy, angles + z, half, -1);
            }
            if (own.d_gain != NULL) {
                *(Floats *)(sums + run * width + z) += dy.first * y.first;
                *(Floats *)(sums + run * width + z + half) += dy.second * y.second;
            }
            dy = with_gains(style.narrow, dy, own.gain + z, half);
            dots += fused(dy.first, y.first, dy.second * y.second);
            store_lanes(FORMAT_FP32, d_normed, z, dy.first);
            store_lanes(FORMAT_FP32, d_normed, z + half, dy.second);
        }
        const float mean = sum_of_lanes(dots) / (float)width;
        const float inverse = inverses[head];
        EACH_REGISTER (z, 0, width) {
            const Floats dy = load_lanes(FORMAT_FP32, d_normed, z);
            const Floats y = reread_lanes(normed, first + z);
            rewrite_lanes(gradient, first + z,
                          norm_gradient_lanes(style.narrow, dy, y, mean, inverse));
        }
    }
}

// A rotation keeps dot products, so without a gain the norm's gradient can be taken first, from the
// turned output.
ALWAYS_INLINE void heads_backward_row(Style style, const Worker *worker, const HeadsBackward *op,
                                      int64_t token, float *gain_sums) {
    const HeadLayout layout = op->layout;
    const int64_t width = layout.head_width;
    const int64_t half = width / 2;
    const int64_t first_head = token * (op->out.cols / width);
    const float *angles = angles_of(&layout, token);
    const Row gradient = input_row(style.kept, row_buffer(worker, 0), &op->gradient, token);
    if (layout.runs[0].gain != NULL) {
        gained_backward_row(style, worker, op, token, gradient, gain_sums);
    }
    const Row out = input_row(style.kept, row_buffer(worker, 1), &op->out, token);
    float *means = row_buffer(worker, 2);
    EACH_HEAD (layout, run, head) {
        if (layout.runs[run].norm && layout.runs[run].gain == NULL) {
            means[head] = group_dot(gradient, out, head * width, width) / (float)width;
        }
    }
    EACH_HEAD (layout, run, head) {
        const HeadRun own = layout.runs[run];
        if (own.gain != NULL || (!own.norm && !own.rope)) {
            continue;
        }
        const float inverse = own.norm ? op->inverses[first_head + head] : 1;
        const float mean = own.norm ? means[head] : 0;
        EACH_REGISTER (i, head * width, half) {
            Partners dy = {read_lanes(gradient, i), read_lanes(gradient, i + half)};
            if (own.norm) {
                dy.first = norm_gradient_lanes(style.narrow, dy.first, reread_lanes(out, i), mean,
                                               inverse);
                dy.second = norm_gradient_lanes(style.narrow, dy.second,
                                                reread_lanes(out, i + half), mean, inverse);
            }
            if (own.rope) {
                dy = rotate_lanes(style.narrow, dy, angles + i - head * width, half, -1);
            }
            rewrite_lanes(gradient, i, dy.first);
            rewrite_lanes(gradient, i + half, dy.second);
        }
    }
    close_row(gradient, &op->gradient, token);
}

static void heads_backward_share(const Worker *worker, const void *context, int64_t share) {
    const GainShares *shares = context;
    const HeadsBackward *op = shares->op;
    const int64_t floats = MAX_GAINED_RUNS * op->layout.head_width;
    float *sums = shares->sums != NULL ? shares->sums + share * floats : NULL;
    if (sums != NULL) {
        fill(sums, 0, floats);
    }
    const bool all_bf16 = is_bf16(&op->gradient) && is_bf16(&op->out) && is_bf16(&op->normed);
    const int64_t end = min_i64((share + 1) * shares->each, op->out.rows);
    for (int64_t token = share * shares->each; token < end; token++) {
        WITH_STYLE(heads_backward_row, op->layout.narrow, all_bf16, worker, op, token, sums);
    }
}

static void heads_backward(Backend *backend, const HeadsBackward *op) {
    Cpu *cpu = as_cpu(backend);
    const int64_t width = op->layout.head_width;
    const bool trains = heads_train_gains(&op->layout);
    const GainShares shares =
        trains ? gain_shares(cpu, op, op->out.rows) : (GainShares){op, NULL, op->out.rows, 1};
    run_rows(cpu, heads_backward_share, &shares, shares.count, shares.each * op->out.cols);
    for (int run = 0; trains && run < MAX_GAINED_RUNS; run++) {
        add_rows(cpu, (RowSum){op->layout.runs[run].d_gain, shares.sums + run * width, shares.count,
                               MAX_GAINED_RUNS * width, width});
    }
}
