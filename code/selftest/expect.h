// Compares results with what was expected, element by element. A mismatch fails the trial, with
// the place and `name`.
#pragma once

#include "selftest/tensors.h"

void expect_values(Trial *trial, const char *name, Matrix actual, Matrix expected);

// The tensor holds `expected`, scaled and rounded to nearest; its tally, if any, has counted that.
void expect_tensor(Trial *trial, const char *name, Tensor tensor, Matrix expected);

void expect_floats(Trial *trial, const char *name, const float *floats, Matrix expected);

// The tensor was computed in bf16, whatever its own format.
void expect_narrow(Trial *trial, const char *name, Tensor tensor);

// A tally that has counted other values before.
Tally *new_tally(Trial *trial);

// It has now also counted `before` being rounded to `after`.
void expect_tally(Trial *trial, const Tally *tally, Format format, Matrix before, Matrix after);
