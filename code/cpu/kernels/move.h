// Operations that move rows: copying, and the two directions of a table look-up.
#pragma once

#include "cpu/kernels/convert.h"

static void copy(Backend *backend, const Tensor *from, const Tensor *to) {
    const Cpu *cpu = as_cpu(backend);
    PARALLEL_FOR (cpu, row, from->rows, ROWS_PER_TASK) {
        load_row(row_buffer(cpu, 0), from, row);
        store_row(to, row, row_buffer(cpu, 0));
    }
}

static inline float token_factor(float alpha, const float *factors, int64_t token) {
    return factors != NULL ? alpha * factors[token] : alpha;
}

static void gather(Backend *backend, const Gather *op) {
    const Cpu *cpu = as_cpu(backend);
    PARALLEL_FOR (cpu, token, op->out.rows, ROWS_PER_TASK) {
        float *values = row_buffer(cpu, 0);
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
}

// Each row of the table belongs to one thread, which adds to it in the order of the tokens.
static void scatter(Backend *backend, const Scatter *op) {
    const Cpu *cpu = as_cpu(backend);
    PARALLEL_FOR (cpu, share, cpu->threads, 1) {
        for (int64_t token = 0; token < op->rows.rows; token++) {
            if (op->ids[token] % cpu->threads == share) {
                add_scaled(tensor_row_data(&op->table, op->ids[token]),
                           read_row(row_buffer(cpu, 0), &op->rows, token),
                           token_factor(op->alpha, op->factors, token), op->rows.cols);
            }
        }
    }
}
