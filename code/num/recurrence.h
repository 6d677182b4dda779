// The element-wise formulas of the Elman recurrence.
#pragma once

#include "num/elementwise.h"

// What holds the state between -1 and 1. The last three are cheaper stand-ins for tanh, and differ
// from it by at most 0.024, 0.306 and 0.238.
typedef enum { SQUASH_TANH, SQUASH_PADE, SQUASH_SOFTSIGN, SQUASH_HARDTANH, SQUASH_COUNT } Squash;

// NaN stays NaN.
NUM_INLINE float clamped(float x, float limit) {
    x = x > limit ? limit : x;
    return x < -limit ? -limit : x;
}

// To a relative 5e-7: going through e^2x - 1 keeps small arguments from cancelling.
NUM_INLINE float fast_tanh(float x) {
    const Exponential e = exponential(2 * clamped(x, 10));
    const float excess = e.power * e.fraction + (e.power - 1);
    return excess / (excess + 2);
}

NUM_INLINE float squashed(Squash kind, float x) {
    const float near = clamped(x, 3);
    switch (kind) {
    case SQUASH_PADE: return near * (27 + near * near) / (27 + 9 * (near * near));
    case SQUASH_SOFTSIGN: return x / (1 + fabsf(x));
    case SQUASH_HARDTANH: return clamped(x, 1);
    default: return fast_tanh(x);
    }
}

// The derivative at x, where y = squashed(kind, x).
NUM_INLINE float squash_slope(Squash kind, float x, float y) {
    const float square = clamped(x, 3) * clamped(x, 3);
    const float pade_root = (9 - square) / (9 + 3 * square);
    switch (kind) {
    case SQUASH_PADE: return pade_root * pade_root;
    case SQUASH_SOFTSIGN: return (1 - fabsf(y)) * (1 - fabsf(y));
    case SQUASH_HARDTANH: return fabsf(x) < 1 ? 1 : 0;
    default: return 1 - y * y;
    }
}

typedef struct {
    float sum, state, out;
} Recurrent;

// One channel of one step. `fed_back` is its part of the last state times the weight. In bf16 the
// squashing is one instruction, with one rounding.
NUM_INLINE Recurrent recur(bool narrow, Squash kind, float fed_back, float drive, float bias,
                           float gate) {
    const float sum = element_add(narrow, element_add(narrow, fed_back, drive), bias);
    const float state = narrowed(narrow, squashed(kind, sum));
    const Recurrent step = {sum, state, glu(narrow, gate_of(gate), state)};
    return step;
}

typedef struct {
    float state; // as the forward pass had it
    float d_sum, d_gate;
} RecurrentGradient;

// `fed_back` is the channel's part of the next step's d_sum times the weight.
NUM_INLINE RecurrentGradient recur_backward(bool narrow, Squash kind, float fed_back, float d_out,
                                            float sum, float gate) {
    const float unrounded = squashed(kind, sum);
    const float state = narrowed(narrow, unrounded);
    const Gate opening = gate_of(gate);
    const Pair gated = glu_gradient(narrow, d_out, opening, silu_slope(opening), state);
    const float d_state = element_add(narrow, gated.second, fed_back);
    const RecurrentGradient step = {
        state, element_mul(narrow, d_state, squash_slope(kind, sum, unrounded)), gated.first};
    return step;
}
