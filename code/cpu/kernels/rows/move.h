// Operations that move rows: copying, and the two directions of a table look-up.
#pragma once

#include "cpu/kernels/vector/convert.h"

typedef struct {
    const Tensor *from, *to;
} Copy;

static void copy_row(const Worker *worker, const void *context, int64_t row) {
    const Copy *op = context;
    load_row(row_buffer(worker, 0), op->from, row);
    store_row(op->to, row, row_buffer(worker, 0));
}

static void copy(Backend *backend, const Tensor *from, const Tensor *to) {
    run_rows(as_cpu(backend), copy_row, &(Copy){from, to}, from->rows, from->cols);
}

static inline float token_factor(float alpha, const float *factors, int64_t token) {
    return factors != NULL ? alpha * factors[token] : alpha;
}

static void gather_row(const Worker *worker, const void *context, int64_t token) {
    const Gather *op = context;
    float *values = row_buffer(worker, 0);
    const float *entry = tensor_row_data(&op->table, op->ids[token]);
    const float factor = token_factor(op->alpha, op->factors, token);
    if (op->addend.data != NULL) {
        load_row(values, &op->addend, token);
        add_scaled(values, entry, factor, op->out.cols);
    } else {
        scale_into(values, entry, factor, op->out.cols);
    }
    store_row(&op->out, token, values);
}

static void gather(Backend *backend, const Gather *op) {
    run_rows(as_cpu(backend), gather_row, op, op->out.rows, op->out.cols);
}

// Each row of the table belongs to one task, which adds to it in the order of the tokens.
static void scatter_share(const Worker *worker, const void *context, int64_t share) {
    const Scatter op = *(const Scatter *)context;
    for (int64_t token = 0; token < op.rows.rows; token++) {
        if ((uint32_t)op.ids[token] % FINE_TASKS == share) {
            add_scaled(tensor_row_data(&op.table, op.ids[token]),
                       read_row(row_buffer(worker, 0), &op.rows, token),
                       token_factor(op.alpha, op.factors, token), op.rows.cols);
        }
    }
}

static void scatter(Backend *backend, const Scatter *op) {
    run_tasks(as_cpu(backend), scatter_share, op, FINE_TASKS);
}
