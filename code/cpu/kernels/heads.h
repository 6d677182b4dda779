// The norms and rotations of attention heads.
#pragma once

#include "cpu/kernels/norm.h"

// `direction` is 1 to turn, and -1 to turn back.
ALWAYS_INLINE void rotate_head(bool narrow, float *restrict head, const HeadLayout *layout,
                               int64_t token, float direction) {
    const int64_t half = layout->head_width / 2;
    const float *restrict angles = layout->rope + token % layout->length * layout->head_width;
#pragma omp simd
    for (int64_t i = 0; i < half; i++) {
        const Pair turned =
            rotate(narrow, head[i], head[half + i], angles[i], direction * angles[half + i]);
        head[i] = turned.first;
        head[half + i] = turned.second;
    }
}

ALWAYS_INLINE void heads_forward_row(bool narrow, const Cpu *cpu, const HeadsForward *op,
                                     int64_t token) {
    const int64_t width = op->layout.head_width;
    int64_t index = token * (op->out.cols / width); // in `inverses`
    float *head = row_buffer(cpu, 0);
    load_row(head, &op->product, token);
    for (const HeadRun *run = op->layout.runs; run < op->layout.runs + MAX_HEAD_RUNS; run++) {
        for (int64_t i = 0; i < run->heads; i++, index++, head += width) {
            if (run->norm) {
                op->inverses[index] = normalize(narrow, head, head, width, GROUP_EPSILON);
            }
            if (run->rope) {
                rotate_head(narrow, head, &op->layout, token, 1);
            }
        }
    }
    store_row(&op->out, token, row_buffer(cpu, 0));
}

static void heads_forward(Backend *backend, const HeadsForward *op) {
    const Cpu *cpu = as_cpu(backend);
    PARALLEL_FOR (cpu, token, op->out.rows, ROWS_PER_TASK) {
        SPECIALISED(heads_forward_row, op->layout.narrow, cpu, op, token);
    }
}

// A rotation keeps dot products, so the norm's gradient can be taken first, from the turned output.
ALWAYS_INLINE void heads_backward_row(bool narrow, const Cpu *cpu, const HeadsBackward *op,
                                      int64_t token) {
    const int64_t width = op->layout.head_width;
    int64_t index = token * (op->out.cols / width);
    const float *out = read_row(row_buffer(cpu, 1), &op->out, token);
    float *gradient = row_buffer(cpu, 0);
    load_row(gradient, &op->gradient, token);
    for (const HeadRun *run = op->layout.runs; run < op->layout.runs + MAX_HEAD_RUNS; run++) {
        for (int64_t i = 0; i < run->heads; i++, index++, out += width, gradient += width) {
            if (run->norm) {
                normalize_gradient(narrow, gradient, out, width, op->inverses[index]);
            }
            if (run->rope) {
                rotate_head(narrow, gradient, &op->layout, token, -1);
            }
        }
    }
    store_row(&op->gradient, token, row_buffer(cpu, 0));
}

static void heads_backward(Backend *backend, const HeadsBackward *op) {
    const Cpu *cpu = as_cpu(backend);
    PARALLEL_FOR (cpu, token, op->out.rows, ROWS_PER_TASK) {
        SPECIALISED(heads_backward_row, op->layout.narrow, cpu, op, token);
    }
}
