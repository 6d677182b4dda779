// Matrix products through cuBLASLt, with a cached plan for each shape. The products that some of
// its releases refuse or get wrong never reach it; the numbers in matmul.c are of NVIDIA's release
// notes.
#pragma once

#include "cuda/queue.h"
#include "ops/tensor.h"

enum { MATMUL_ALIGNMENT = 16 }; // in bytes, of every row of every matrix

// out[i][j] = alpha * sum over k of left[i][k] * right[j][k], on the codes: scales are ignored.
//
//     operands       out               also
//     int8           int32             alpha is 1
//     e4m3, e5m2     bf16 or fp32      not both e5m2
//     bf16, fp16     the same or fp32
//     fp32           fp32
//
// 8-bit operands cannot be transposed, and need multiples of 16 for k and for the columns of `out`.
typedef struct {
    Tensor left, right, out;
    bool left_transposed, right_transposed; // stored as [k][i], and as [k][j]
    float alpha;
    bool accumulate; // add to `out`
    bool fp16_sums;  // everything is fp16, alpha included
} Matmul;

typedef struct Multiplier Multiplier;

// Loads cuBLASLt, and takes the workspace that it wants on a card of that compute capability.
Status multiplier_create(Queue *queue, int capability, Multiplier **multiplier);
void multiplier_destroy(Multiplier *multiplier); // accepts NULL

// Enqueues a product. A failure is the queue's fault.
void multiplier_run(Multiplier *multiplier, const Matmul *matmul);
