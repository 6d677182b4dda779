// What an 8-bit backward pass must know of dY before it can round any of it. If the operation that
// writes dY notes this, dY is read only once.
//
// A back end's expect_gradient says where the peaks go. They are given to that operation, and then
// to linear_backward, with no other linear_backward or expect_gradient in between.
#pragma once

typedef struct {
    float *rows; // [T]: of dY as it is stored; NULL if no peaks are wanted
    // Of each column once the rows are balanced (num/scale.h). They start as zeros, on 32 bytes,
    // and have room for a multiple of 8.
    float *columns;
    const float *input_rows; // [T]: the peaks of X's rows, in the unit below
    float input_unit;
} Peaks;
