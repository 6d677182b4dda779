// The gated Elman recurrence, over whole sequences. With I the width, token t computes
//
//     sums[t] = h[t - 1] * W^T + drive[t] + bias
//     h[t]    = squashed(sums[t])
//     out[t]  = h[t] * silu(gate[t])
//
// where h[t - 1] is 0 at the start of a document. W's recipe is all fp32 or all bf16, and chooses
// the arithmetic: in bf16 the formulas of num/recurrence.h are narrow, and the products with W are
// added up in fp32. These operations leave a linear layer's product valid.
#pragma once

#include "num/recurrence.h"
#include "ops/linear.h"

enum { MOST_RECURRENT_WIDTH = 4096 };

// "tanh", "pade", "softsign" or "hardtanh".
const char *squash_name(Squash squash);

typedef struct {
    int64_t sequences, length;
    int64_t width; // I, a multiple of 32
    Squash squash;
} RecurrenceShape;

// Tensors are [sequences * length, I], as for ops/rows.h.
typedef struct {
    RecurrenceShape shape;
    const Weight *weight;  // W, [I, I], packed; its alpha is 1
    const float *bias;     // [I]
    const int32_t *starts; // of each token's document, as a position in its sequence
    // If not NULL, [sequences, I]: the state before each sequence, which the last one replaces.
    float *carried;
    Tensor product; // the drive; may be the memory of `sums`
    Tensor gate;    // 16- or 32-bit
    Tensor sums;    // in the format of the arithmetic
    Tensor out;
} RecurrenceForward;

// W's gradient is one more matmul, over all tokens: that of a linear layer whose X is `previous`
// and whose dY is `d_sums`. Both are in the format of the arithmetic.
typedef struct {
    RecurrenceForward forward; // as it was run, with nothing carried; its product is not read
    Tensor product;            // the gradient of its `out`; may be the memory of `d_sums`
    Tensor d_sums;             // which is the drive's gradient too
    Tensor d_gate;
    Tensor previous; // h[t - 1]
    float *d_bias;   // [I], added to; NULL if the bias is not trained
} RecurrenceBackward;

NUM_INLINE bool recurrence_is_narrow(const RecurrenceForward *op) {
    return op->sums.format == FORMAT_BF16;
}

// Whether a state reaches a position of a sequence from the one before.
NUM_INLINE bool recurrence_continues(const RecurrenceForward *op, int64_t sequence,
                                     int64_t position) {
    if (position == 0) {
        return op->carried != NULL;
    }
    return position < op->shape.length &&
           op->starts[sequence * op->shape.length + position] != position;
}
