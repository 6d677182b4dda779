// tscale's gate.
#pragma once

#include "cpu/kernels/convert.h"

// swizzled[way][z] = values[way * stride + (z ^ way)], for one head.
ALWAYS_INLINE void swizzle(float swizzled[COMBINE_WAYS][GROUP_WIDTH], const float *values,
                           int64_t stride) {
#pragma GCC unroll 4
    for (int way = 0; way < COMBINE_WAYS; way++) {
        for (int z = 0; z < GROUP_WIDTH; z += VECTOR_LANES) {
            const Floats lanes = *(const Floats *)(values + way * stride + z);
            Floats turned = {0};
#pragma GCC unroll 16
            for (int lane = 0; lane < VECTOR_LANES; lane++) {
                turned[lane] = lanes[lane ^ way];
            }
            *(Floats *)&swizzled[way][z] = turned;
        }
    }
}

ALWAYS_INLINE void combine_forward_row(bool narrow, const Cpu *cpu, const CombineForward *op,
                                       int64_t token) {
    const float *gate = read_row(row_buffer(cpu, 0), &op->gate, token);
    const float *attended = read_row(row_buffer(cpu, 1), &op->attended, token);
    float *out = row_buffer(cpu, 2);
    for (int64_t first = 0; first < op->gate.cols; first += GROUP_WIDTH) {
        float gates[COMBINE_WAYS][GROUP_WIDTH];
        swizzle(gates, gate + first, 0);
        for (int way = 0; way < COMBINE_WAYS; way++, out += GROUP_WIDTH) {
#pragma omp simd
            for (int z = 0; z < GROUP_WIDTH; z++) {
                out[z] = element_mul(narrow, gates[way][z], attended[first + z]);
            }
        }
    }
    store_row(&op->out, token, row_buffer(cpu, 2));
}

static void combine_forward(Backend *backend, const CombineForward *op) {
    const Cpu *cpu = as_cpu(backend);
    PARALLEL_FOR (cpu, token, op->out.rows, ROWS_PER_TASK) {
        SPECIALISED(combine_forward_row, op->narrow, cpu, op, token);
    }
}

// Replaces a head's `gate` and `attended` by their gradients, and spoils d_out.
ALWAYS_INLINE void combine_backward_head(bool narrow, float *restrict gate,
                                         float *restrict attended, float *restrict d_out) {
    float swizzled[COMBINE_WAYS][GROUP_WIDTH];
    swizzle(swizzled, gate, 0);
    for (int z = 0; z < GROUP_WIDTH; z++) {
        float sum = 0;
#pragma GCC unroll 4
        for (int way = 0; way < COMBINE_WAYS; way++) {
            float *gradient = &d_out[way * GROUP_WIDTH + z];
            sum += element_mul(narrow, *gradient, swizzled[way][z]);
            *gradient = element_mul(narrow, *gradient, attended[z]);
        }
        attended[z] = sum;
    }
    swizzle(swizzled, d_out, GROUP_WIDTH);
    for (int z = 0; z < GROUP_WIDTH; z++) {
        gate[z] = swizzled[0][z] + swizzled[1][z] + swizzled[2][z] + swizzled[3][z];
    }
}

static void combine_backward(Backend *backend, const CombineBackward *op) {
    const Cpu *cpu = as_cpu(backend);
    PARALLEL_FOR (cpu, token, op->gate.rows, ROWS_PER_TASK) {
        float *gate = row_buffer(cpu, 0);
        float *attended = row_buffer(cpu, 1);
        float *d_out = row_buffer(cpu, 2);
        load_row(gate, &op->gate, token);
        load_row(attended, &op->attended, token);
        load_row(d_out, &op->product, token);
        for (int64_t first = 0; first < op->gate.cols; first += GROUP_WIDTH) {
            SPECIALISED(combine_backward_head, op->narrow, gate + first, attended + first,
                        d_out + first * COMBINE_WAYS);
        }
        store_row(&op->d_gate, token, gate);
        store_row(&op->d_attended, token, attended);
    }
}
