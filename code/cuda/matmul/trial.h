// The kernels that make up a product for epilogue_check.c, and judge it.
#pragma once

#include "cuda/kernels/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

// The largest magnitude that cuda_fill_trial gives a format's codes. fp8's are so small that a
// tensor core, which keeps 13 bits after the point, adds hundreds of their products exactly.
NUM_INLINE int trial_peak(Format format) {
    return format == FORMAT_INT8 ? 127 : format == FORMAT_FP32 ? 1 : 4;
}

// Fills an 8-bit tensor with whole numbers, or an fp32 one with fractions. Any row scales are from
// 0.5 to 2, but with `has_nan` the second is a NaN.
void cuda_fill_trial(Backend *backend, const Tensor *tensor, uint32_t key, bool has_nan);

typedef struct {
    Tensor actual; // some rows of the library's `out`
    Tensor sums;   // the same rows of the raw product, with both scales attached
    int64_t first; // the first of those rows
    float alpha;
    float sum_bound;  // of the magnitudes of a sum's terms
    bool accumulates; // to what cuda_fill_trial wrote with this key:
    uint32_t key;
    uint32_t *is_wrong; // on the device; set if a value is not what it should be
} CompareTrial;

void cuda_compare_trial(Backend *backend, const CompareTrial *op);

#ifdef __cplusplus
}
#endif
