// The element-wise formulas of the operations, written once for every back end.
//
// With `narrow` set (precision.elementwise = bf16) a formula works as bf16 hardware would: the
// operands and the result of each multiplication and addition are rounded to bf16. Sums over a row
// stay in fp32, and belong to the caller.
#pragma once

#include "num/format.h"

NUM_INLINE float narrowed(bool narrow, float x) {
    return narrow ? format_round(FORMAT_BF16, x) : x;
}

NUM_INLINE float element_mul(bool narrow, float a, float b) {
    return narrowed(narrow, narrowed(narrow, a) * narrowed(narrow, b));
}

NUM_INLINE float element_add(bool narrow, float a, float b) {
    return narrowed(narrow, narrowed(narrow, a) + narrowed(narrow, b));
}

// e^x to a relative 2e-7. It is 0 below -60, where it no longer counts beside a softmax's largest
// term and would breed slow denormals, and stops growing at 88. NaN stays NaN.
NUM_INLINE float fast_exp(float x) {
    const float bounded = x > 88 ? 88 : x;
    const float shifted = bounded * 1.44269504F + 0x1.8p23F; // its low bits are n = round(x / ln 2)
    const float n = shifted - 0x1.8p23F;
    const float r = (bounded - n * 0.693359375F) + n * 2.12194440e-4F; // ln 2 in two parts
    const float r2 = r * r;
    const float low = 0.5F + r * 0.166665770F;
    const float high = 0.0416665544F + r * 0.00836314075F + r2 * 0.00139261761F;
    const float series = 1 + (r + r2 * (low + r2 * high));
    const float power = float_from_bits((float_to_bits(shifted) + 127) << 23);
    return x < -60 ? 0 : series * power;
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

NUM_INLINE float swiglu(bool narrow, float gate, float up) {
    return element_mul(narrow, element_mul(narrow, gate, sigmoid(gate)), up);
}

// The gradients of gate and of up.
NUM_INLINE Pair swiglu_gradient(bool narrow, float dy, float gate, float up) {
    const float s = sigmoid(gate);
    const float slope = s * (1 + gate * (1 - s));
    const Pair gradient = {
        element_mul(narrow, element_mul(narrow, dy, up), slope),
        element_mul(narrow, dy, element_mul(narrow, gate, s)),
    };
    return gradient;
}
