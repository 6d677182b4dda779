// How the fp8 tensor cores of Ada and Hopper add, as Microsoft's MMA-Sim describes it. A group of
// products and the running sum are aligned to the largest exponent among them, and each is cut to
// 13 bits after the point. So is their sum. A product's exponent is the sum of its factors', and a
// subnormal factor has that of the least normal value.
#pragma once

#include "num/format.h"

namespace emulator {

using Floats = float __attribute__((vector_size(32))); // eight sums go side by side

constexpr int ADA_GROUP = 16, HOPPER_GROUP = 32;

// sums += a[k] * b[k] over one group. The factors are values of two fp8 formats.
void add_short_group(Floats &sums, Format a_format, const float *a, Format b_format,
                     const Floats *b, int terms);

} // namespace emulator
