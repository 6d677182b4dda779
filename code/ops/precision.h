// Which format each part of a model runs in.
#pragma once

#include "base/error.h"
#include "num/format.h"

// How one linear layer's three products are rounded.
typedef struct {
    Format matmul;    // what the multipliers take: int8, e4m3 (named fp8), fp16, bf16 or fp32
    Format params;    // W is rounded to this; every value of it is exact in `matmul`
    Format state;     // likewise X
    Format gradients; // dY: the same as `matmul`, or e5m2 under fp8
    bool fp16_sums;   // under fp16: Y and dX accumulate in fp16, 16 terms at a time; dW never does
    bool dither;      // an 8-bit dY is dithered
    bool one_scale;   // the 8-bit backward pass scales dY, and X for dW, by tensor: for comparison
} Recipe;

typedef struct {
    Recipe linear;
    Recipe head;          // the output layer
    Recipe recurrence;    // a recurrent weight's: all bf16 if `narrow`, and otherwise all fp32
    Format attention;     // e4m3 (named fp8), fp16, bf16 or fp32
    int attention_passes; // of the fp8 backward pass: 1 or 2
    Format activations;   // how tensors are kept between operations: fp32, fp16 or bf16
    bool narrow;          // element-wise arithmetic is bf16
} Precision;

enum { PRECISION_AUTO = -1 };

// The [precision] settings as a user gives them. Each int is a Format or PRECISION_AUTO.
typedef struct {
    int matmul, attention, params, state, activations, head, gradients, accumulate, elementwise;
    int attention_passes; // 1, 2 or PRECISION_AUTO
    bool dither;
    bool one_scale;
} PrecisionChoice;

// A choice of those two formats, with everything else following them.
PrecisionChoice precision_choice(int matmul, int attention);

// Fills in what follows from `matmul` and `attention`, which must not be PRECISION_AUTO. Refuses a
// combination that makes no sense, with the reason.
Status precision_resolve(const PrecisionChoice *choice, Precision *precision);

// "fp32", "bf16", "fp16", "e4m3", "e5m2", "int8" or "int32".
const char *format_name(Format format);

// The same, except that a matmul or attention in e4m3 is called "fp8".
const char *arithmetic_name(Format format);
