// The operations that work a token at a time. Each reads rows of any format into fp32, applies the
// formulas of num/elementwise.h (in bf16 if `narrow`), and writes rows as ops/tensor.h describes.
// Outputs are overwritten unless the comment says otherwise. T is the number of tokens.
//
// Gradients are written in 16- or 32-bit formats only.
//
// An input named `product` comes from a linear layer. It may be the very memory of the output
// that was offered to that layer.
#pragma once

#include "ops/peaks.h"
#include "ops/tensor.h"

enum {
    GROUP_WIDTH = 128, // tscale normalises runs of this many values, and its heads are this wide
    COMBINE_WAYS = 4,
    MAX_HEAD_RUNS = 4,
    MAX_GAINED_RUNS = 2, // of those
};

#define GROUP_EPSILON 1e-6F

// out[t] = addend[t] + alpha * factors[t] * table[ids[t]]
typedef struct {
    Tensor table;         // fp32 [ids, width]
    const int32_t *ids;   // [T]
    const float *factors; // [T]; NULL for ones
    float alpha;
    Tensor addend; // optional; may be a product
    Tensor out;    // [T, width], 16- or 32-bit
} Gather;

// table[ids[t]] += alpha * factors[t] * rows[t], in the order of t
typedef struct {
    Tensor table; // fp32
    const int32_t *ids;
    const float *factors; // NULL for ones
    float alpha;
    Tensor rows; // [T, width]
} Scatter;

// out = product + bias[col], added in fp32. A bias is a multiple of 32 wide.
typedef struct {
    Tensor product;
    const float *bias;
    Tensor out; // 16- or 32-bit
} AddBias;

// d_bias[col] += the sum of dy over the tokens. It may come between the operation that notes dY's
// peaks and linear_backward, and leaves those peaks and any product as they are.
typedef struct {
    Tensor dy; // 16- or 32-bit
    float *d_bias;
} BiasGradient;

// y = x / sqrt(mean(x^2) + epsilon) * gain, the mean taken over each group of values.
//
// The layer_norm operations take the mean away from x first, and add the bias last. Their group is
// the whole row, a multiple of 32, and they need a gain.
typedef struct {
    int64_t group; // GROUP_WIDTH, or the whole row
    float epsilon;
    const float *gain; // [width]; NULL for ones
    bool narrow;
    const float *bias; // [width]; only for layer_norm
} Norm;

// sum = x + addend, always in fp32; out = norm(sum). Without an addend, `sum` is a copy of x.
typedef struct {
    Norm norm;
    Tensor x;      // fp32 [T, width]
    Tensor addend; // optional; may be a product
    Tensor sum;    // fp32; may be x itself
    Tensor out;
} NormForward;

typedef struct {
    Norm norm;
    Tensor x;        // the forward pass's `sum`
    Tensor product;  // the gradient of its `out`
    Tensor dx;       // fp32
    bool accumulate; // add to dx, in fp32
    float *d_gain;   // [width], added to; NULL if the gain is not trained
    float *d_bias;   // likewise; NULL if and only if layer_norm's d_gain is
    Peaks peaks;     // of dx; never for layer_norm
} NormBackward;

// Neighbouring heads that are treated alike: normalised, multiplied by a gain, then turned by RoPE.
// Runs with a gain come first, and are at most MAX_GAINED_RUNS.
typedef struct {
    int64_t heads; // 0 in unused runs
    bool norm, rope;
    const float *gain; // [head_width], for each of the heads; NULL for none; only with `norm`
    float *d_gain;     // added to; NULL if the gain is not trained
} HeadRun;

// A row as a series of heads, such as queries, keys and values.
typedef struct {
    int64_t head_width; // 64, 128 or 256
    HeadRun runs[MAX_HEAD_RUNS];
    // [length, head_width]: a position's cosines, then its sines; may be NULL if no run is turned.
    // Both may be scaled, as YaRN has them, unless a run is normalised without a gain and turned.
    const float *rope;
    int64_t length; // row t has position t % length
    bool narrow;
    float epsilon; // of the norms
} HeadLayout;

static inline bool heads_train_gains(const HeadLayout *layout) {
    bool trains = false;
    for (int run = 0; run < MAX_GAINED_RUNS; run++) {
        trains = trains || layout->runs[run].d_gain != NULL;
    }
    return trains;
}

typedef struct {
    HeadLayout layout;
    Tensor product;  // [T, heads * head_width]
    Tensor out;      // 16- or 32-bit
    float *inverses; // [T, heads]: each normalised head's 1/rms; NULL if there are none
    // The heads that have a gain, before it and RoPE, in the format of `out`. Absent if there are
    // none, or if no backward pass follows.
    Tensor normed;
} HeadsForward;

typedef struct {
    HeadLayout layout;
    Tensor out; // from the forward pass, as are `inverses` and `normed`
    const float *inverses;
    Tensor gradient; // of `out` on entry, and of the product on return
    Peaks peaks;     // of that
    Tensor normed;
} HeadsBackward;

// tscale's gate: out[head, r, z] = g[head, z ^ r] * attended[head, z], for r < COMBINE_WAYS, where
// g is `gate` with each head normalised (with GROUP_EPSILON). Doing that here saves a pass each
// way.
typedef struct {
    Tensor gate, attended; // [T, heads * GROUP_WIDTH]
    Tensor out;            // [T, heads * COMBINE_WAYS * GROUP_WIDTH]
    bool narrow;
} CombineForward;

typedef struct {
    Tensor gate, attended;
    Tensor product; // the gradient of the forward pass's `out`
    Tensor d_gate, d_attended;
    bool narrow;
} CombineBackward;

typedef enum {
    // hidden = norm(product) by GROUP_WIDTH and GROUP_EPSILON; out = relu(hidden)
    ACTIVATION_NORM_RELU,
    // hidden = product, which is gates, then as many values; out = silu(gate) * value
    ACTIVATION_SWIGLU,
    // likewise, with out = gelu(gate) * value; GELU is in its tanh approximation
    ACTIVATION_GEGLU,
    // hidden = product; out = gelu(product)
    ACTIVATION_GELU,
} ActivationKind;

// The middle of a feed-forward block. `out` is computed before `hidden` is rounded.
typedef struct {
    ActivationKind kind;
    Tensor product;
    Tensor hidden;   // 16- or 32-bit; kept for the backward pass
    float *inverses; // [T, groups]: each group's 1/rms; only for ACTIVATION_NORM_RELU
    Tensor out;
    bool narrow;
} ActivationForward;

typedef struct {
    ActivationKind kind;
    Tensor hidden;
    const float *inverses;
    Tensor product;  // the gradient of the forward pass's `out`
    Tensor gradient; // of the forward pass's product
    bool narrow;
    Peaks peaks; // of `gradient`
} ActivationBackward;

// hidden = product; out = silu(product), of as many of its first columns as `out` has.
typedef struct {
    Tensor product;
    Tensor hidden; // 16- or 32-bit
    Tensor out;
    bool narrow;
} SiluForward;

typedef struct {
    Tensor x;       // those columns of `hidden`
    Tensor product; // the gradient of the forward pass's `out`
    Tensor dx;
    bool narrow;
} SiluBackward;

// With logits = product + bias and p = softmax(logits): losses[t] = -ln p[targets[t]].
//
// In training, the gradient scale * weights[t] * (p - onehot) is given in two parts. The target's
// entry is far the largest, and would leave no 8-bit codes for the others; so `out` gets the
// gradient with a zero in its place, and target_gradients[t] gets the entry.
//
// The bias and the product's column scales may be read up to the next multiple of 8 values.
typedef struct {
    Tensor product;         // [T, vocabulary]
    const float *bias;      // [vocabulary]; NULL for none
    const int32_t *targets; // [T]
    const float *weights;   // [T]
    float scale;
    float *losses;           // [T], not weighted
    Tensor out;              // fp32: the gradient in training, and otherwise the logits
    float *target_gradients; // [T]; NULL when not training
    Peaks peaks;             // of the gradient
} CrossEntropy;
