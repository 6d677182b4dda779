// The tensors of a case: making them, filling them and reading them back.
#pragma once

#include "selftest/matrix.h"

// What a tensor is filled with. Magnitudes are about 1 unless a pattern says otherwise.
typedef enum {
    FILL_PLAIN,
    FILL_UNEVEN,      // rows and columns of several sizes, so that a misplaced scale shows
    FILL_MILLIONFOLD, // rows that differ in size by up to a factor of a million
    FILL_EDGES,       // rows of zeros, of denormals, of tiny values, and with one outlier
    FILL_NAN,         // row i has a NaN in column i; the last row has none
    FILL_INFINITY,    // likewise, of either sign
    FILL_ONES,        // every 8-bit code is the largest
    FILL_SIGNS,       // likewise, with 1 in even rows and -1 in odd ones
    FILL_TIES,        // halfway between the values of narrower formats, and beyond their range
    FILL_POSITIVE,
    FILL_HUGE_GATES,     // the first half of each row has every magnitude from 1 to 1e30
    FILL_LARGE_CHANNELS, // a few columns a thousand times the rest, as in a pretrained model
} Fill;

enum { LARGE_CHANNEL_STEP = 11, LARGE_CHANNELS = 4 }; // from column 0 on

// Full of NaN. An fp32 one has no padding, unless the trial is strided.
Tensor new_output(Trial *trial, Format format, int64_t rows, int64_t cols);

// An input and the values that it holds, which are rounded to its format.
typedef struct {
    Tensor tensor;
    Matrix values;
} Input;

Input new_input(Trial *trial, Format format, int64_t rows, int64_t cols, Fill fill);

// With a scale for each row and each column, as a linear layer may leave its product.
Input new_scaled_input(Trial *trial, Format format, int64_t rows, int64_t cols, Fill fill);

// fp32 without padding, as parameters and vectors are.
Input new_floats(Trial *trial, int64_t rows, int64_t cols, Fill fill);
float *new_vector(Trial *trial, int64_t count); // full of NaN

// Random numbers below `limit`, with repeats; the first is the largest and the last is 0.
int32_t *new_ids(Trial *trial, int64_t count, int64_t limit);

// Replaces what a tensor holds, and returns the values as rounded.
Matrix write_tensor(Trial *trial, Tensor tensor, Matrix values);

Matrix read_tensor(Trial *trial, Tensor tensor);
Matrix read_floats(Trial *trial, const float *floats, int64_t rows, int64_t cols);
