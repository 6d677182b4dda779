// The element-wise formulas of the operations, written once for every back end.
//
// With `narrow` set (precision.elementwise = bf16) a formula works as bf16 hardware would: the
// operands and the result of each multiplication and addition are rounded to bf16. Sums over a row
// stay in fp32, and belong to the caller.
#pragma once

#include "num/format.h"

// Rounds by Veltkamp's splitting, in a third of format_round's instructions. The two agree on
// magnitudes from 2^-126 to 2^111; much larger ones become NaN.
NUM_INLINE float narrowed(bool narrow, float x) {
    const float spread = x * 65537;
    return narrow ? spread - (spread - x) : x;
}

NUM_INLINE float element_mul(bool narrow, float a, float b) {
    return narrowed(narrow, narrowed(narrow, a) * narrowed(narrow, b));
}

NUM_INLINE float element_add(bool narrow, float a, float b) {
    return narrowed(narrow, narrowed(narrow, a) + narrowed(narrow, b));
}

// a * b + c, in one rounding where the host's processor has an instruction for it.
NUM_INLINE float multiply_and_add(float a, float b, float c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    return fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

// e^x = power * (1 + fraction), where the power is one of two.
typedef struct {
    float power, fraction;
} Exponential;

// For x from -87 to 88.
NUM_INLINE Exponential exponential(float x) {
    const float shifted = multiply_and_add(x, 1.44269504F, 0x1.8p23F);
    const float n = shifted - 0x1.8p23F; // round(x / ln 2), which is also the low bits of `shifted`
    const float r =                      // ln 2 is taken in two parts
        multiply_and_add(n, 2.12194440e-4F, multiply_and_add(n, -0.693359375F, x));
    const float r2 = r * r;
    const float low = multiply_and_add(r, 0.166665770F, 0.5F);
    const float high =
        multiply_and_add(r2, 0.00139261761F, multiply_and_add(r, 0.00836314075F, 0.0416665544F));
    const Exponential parts = {float_from_bits((float_to_bits(shifted) + 127) << 23),
                               multiply_and_add(r2, multiply_and_add(r2, high, low), r)};
    return parts;
}

// e^x to a relative 2e-7. It is 0 below -60, where it no longer counts beside a softmax's largest
// term and would breed slow denormals, and stops growing at 88. NaN stays NaN.
NUM_INLINE float fast_exp(float x) {
    const Exponential e = exponential(x > 88 ? 88 : x);
    return x < -60 ? 0 : (1 + e.fraction) * e.power;
}

NUM_INLINE float sigmoid(float x) {
    return 1 / (1 + fast_exp(-x));
}

NUM_INLINE float inverse_rms(float sum_of_squares, int64_t count, float epsilon) {
    return 1 / sqrtf(sum_of_squares / (float)count + epsilon);
}

// For y = x * inverse over a group: dx from dy, given the group's mean of dy * y.
NUM_INLINE float norm_gradient(bool narrow, float dy, float y, float mean_dy_y, float inverse) {
    const float tangent = element_add(narrow, dy, -element_mul(narrow, y, mean_dy_y));
    return element_mul(narrow, tangent, inverse);
}

// The mean of some values, and the sum of their squared distances from it.
typedef struct {
    float mean, squares;
} Moments;

// Welford's update, for one more value. `share` is 1 over the new count.
NUM_INLINE Moments moments_with(Moments moments, float x, float share) {
    const float distance = x - moments.mean;
    const float mean = moments.mean + distance * share;
    const Moments next = {mean, moments.squares + distance * (x - mean)};
    return next;
}

// What `count` values add to the squares of a larger set, whose mean is `mean`.
NUM_INLINE float squares_about(Moments part, float count, float mean) {
    return part.squares + count * ((part.mean - mean) * (part.mean - mean));
}

// The mean is taken away in fp32, since it may be far larger than what is left.
NUM_INLINE float standardized(bool narrow, float x, float mean, float inverse) {
    return element_mul(narrow, x - mean, inverse);
}

// For y = standardized(x) over a row: dx from dy, given the row's means of dy and of dy * y.
NUM_INLINE float layer_norm_gradient(bool narrow, float dy, float y, float mean_dy, float mean_dy_y,
                                     float inverse) {
    return norm_gradient(narrow, element_add(narrow, dy, -mean_dy), y, mean_dy_y, inverse);
}

typedef struct {
    float first, second;
} Pair;

// Turns a pair by an angle. Negating the sine turns it back, which is also the gradient.
NUM_INLINE Pair rotate(bool narrow, float a, float b, float cosine, float sine) {
    const Pair turned = {
        element_add(narrow, element_mul(narrow, a, cosine), -element_mul(narrow, b, sine)),
        element_add(narrow, element_mul(narrow, a, sine), element_mul(narrow, b, cosine)),
    };
    return turned;
}

// NaN stays NaN.
NUM_INLINE float relu(float x) {
    return x < 0 ? 0 : x;
}

// A gate's input with its sigmoid, which each back end computes in its own fastest way.
typedef struct {
    float x, sigmoid;
} Gate;

NUM_INLINE Gate gate_of(float x) {
    const Gate gate = {x, sigmoid(x)};
    return gate;
}

NUM_INLINE float silu(bool narrow, Gate gate) {
    return element_mul(narrow, gate.x, gate.sigmoid);
}

NUM_INLINE float silu_slope(Gate gate) {
    return gate.sigmoid * (1 + gate.x * (1 - gate.sigmoid));
}

// GELU's tanh approximation is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x^2)), so it is the silu
// of a Gate with that sigmoid. Beyond GELU_REACH the sigmoid is within 1e-21 of 0 or 1, and is
// taken as that: the cube could overflow, and the tail would breed slow denormals.
#define GELU_LINEAR 1.59576912F  // 2 * sqrt(2 / pi)
#define GELU_CUBIC 0.0713548163F // 0.044715 times that
#define GELU_REACH 8.0F

// NaN stays NaN.
NUM_INLINE float within_gelu_reach(float x) {
    const float above = x < -GELU_REACH ? -GELU_REACH : x;
    return above > GELU_REACH ? GELU_REACH : above;
}

NUM_INLINE float gelu_argument(float x) {
    const float near = within_gelu_reach(x);
    return near * (GELU_LINEAR + GELU_CUBIC * (near * near));
}

NUM_INLINE Gate gelu_gate(float x, float sigmoid_of_argument) {
    const Gate gate = {x < -GELU_REACH ? -GELU_REACH : x,
                       x < -GELU_REACH ? 0 : sigmoid_of_argument};
    return gate;
}

NUM_INLINE float gelu_slope(Gate gate) {
    const float near = within_gelu_reach(gate.x);
    const float steepness = near * (GELU_LINEAR + 3 * GELU_CUBIC * (near * near));
    return gate.sigmoid * (1 + steepness * (1 - gate.sigmoid));
}

// SwiGLU or GEGLU, as the gate is.
NUM_INLINE float glu(bool narrow, Gate gate, float up) {
    return element_mul(narrow, silu(narrow, gate), up);
}

// The gradients of gate and of up, given the slope of x * sigmoid.
NUM_INLINE Pair glu_gradient(bool narrow, float dy, Gate gate, float slope, float up) {
    const Pair gradient = {
        element_mul(narrow, element_mul(narrow, dy, up), slope),
        element_mul(narrow, dy, silu(narrow, gate)),
    };
    return gradient;
}
