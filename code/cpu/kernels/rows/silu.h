// The silu that leads into a recurrence.
#pragma once

#include "cpu/kernels/vector/convert.h"

// A product that is already where it is to be kept is only read, as far as `out` needs it.
ALWAYS_INLINE void silu_forward_row(bool narrow, const Worker *worker, const SiluForward *op,
                                    const Tensor *wanted, bool in_place, int64_t token) {
    float *restrict values = row_buffer(worker, 0);
    load_row(values, wanted, token);
    if (!in_place) {
        store_row(&op->hidden, token, values);
    }
    for (int64_t i = 0; i < op->out.cols; i++) {
        values[i] = silu(narrow, gate_of(values[i]));
    }
    store_row(&op->out, token, values);
}

static void silu_forward_task(const Worker *worker, const void *context, int64_t token) {
    const SiluForward *op = context;
    const bool in_place = op->product.data == op->hidden.data && op->product.row_scales == NULL &&
                          op->product.col_scales == NULL;
    const Tensor wanted = tensor_cols(op->product, 0, in_place ? op->out.cols : op->hidden.cols);
    SPECIALISED(silu_forward_row, op->narrow, worker, op, &wanted, in_place, token);
}

static void silu_forward(Backend *backend, const SiluForward *op) {
    run_rows(as_cpu(backend), silu_forward_task, op, op->out.rows, op->out.cols);
}

ALWAYS_INLINE void silu_backward_row(bool narrow, const Worker *worker, const SiluBackward *op,
                                     int64_t token) {
    const float *restrict x = read_row(row_buffer(worker, 1), &op->x, token);
    float *restrict gradient = row_buffer(worker, 0);
    load_row(gradient, &op->product, token);
    for (int64_t i = 0; i < op->x.cols; i++) {
        gradient[i] = element_mul(narrow, gradient[i], silu_slope(gate_of(x[i])));
    }
    store_row(&op->dx, token, gradient);
}

static void silu_backward_task(const Worker *worker, const void *context, int64_t token) {
    const SiluBackward *op = context;
    SPECIALISED(silu_backward_row, op->narrow, worker, op, token);
}

static void silu_backward(Backend *backend, const SiluBackward *op) {
    run_rows(as_cpu(backend), silu_backward_task, op, op->x.rows, op->x.cols);
}
