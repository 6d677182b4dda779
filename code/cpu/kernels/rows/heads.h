// The norms and rotations of attention heads.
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
                inverse_rms(group_dot(in, in, head * width, width), width, GROUP_EPSILON);
        }
    }
    EACH_HEAD (layout, run, head) {
        const HeadRun own = layout.runs[run];
        const Floats inverse = all_lanes(own.norm ? op->inverses[first_head + head] : 1);
        if (!own.norm && !own.rope && in.data == out.data) {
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
    const bool all_bf16 = is_bf16(&op->product) && is_bf16(&op->out);
    WITH_STYLE(heads_forward_row, op->layout.narrow, all_bf16, worker, op, token);
}

static void heads_forward(Backend *backend, const HeadsForward *op) {
    run_rows(as_cpu(backend), heads_forward_task, op, op->out.rows, op->out.cols);
}

// A rotation keeps dot products, so the norm's gradient can be taken first, from the turned output.
ALWAYS_INLINE void heads_backward_row(Style style, const Worker *worker, const HeadsBackward *op,
                                      int64_t token) {
    const HeadLayout layout = op->layout;
    const int64_t width = layout.head_width;
    const int64_t half = width / 2;
    const int64_t first_head = token * (op->out.cols / width);
    const float *angles = angles_of(&layout, token);
    const Row gradient = input_row(style.kept, row_buffer(worker, 0), &op->gradient, token);
    const Row out = input_row(style.kept, row_buffer(worker, 1), &op->out, token);
    float *means = row_buffer(worker, 2);
    EACH_HEAD (layout, run, head) {
        if (layout.runs[run].norm) {
            means[head] = group_dot(gradient, out, head * width, width) / (float)width;
        }
    }
    EACH_HEAD (layout, run, head) {
        const HeadRun own = layout.runs[run];
        const float inverse = own.norm ? op->inverses[first_head + head] : 1;
        const float mean = own.norm ? means[head] : 0;
        if (!own.norm && !own.rope) {
            continue;
        }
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

static void heads_backward_task(const Worker *worker, const void *context, int64_t token) {
    const HeadsBackward *op = context;
    const bool all_bf16 = is_bf16(&op->gradient) && is_bf16(&op->out);
    WITH_STYLE(heads_backward_row, op->layout.narrow, all_bf16, worker, op, token);
}

static void heads_backward(Backend *backend, const HeadsBackward *op) {
    run_rows(as_cpu(backend), heads_backward_task, op, op->out.rows, op->out.cols);
}
