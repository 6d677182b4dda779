// What the files of the linear layer share.
#pragma once

#include "cuda/state.h"

// `out` and, for dW, the tokens are padded with zeros to a multiple of this. cuBLASLt's rule is 16;
// more starts each row on a whole pair of sectors.
enum { PADDING = 64 };
_Static_assert((int)PADDING == (int)ROTATION_RUN, "a rotated line needs no other padding");

static inline int64_t padded(int64_t count) {
    return round_up(count, PADDING);
}

static inline void *buffer(const Backend *backend, LinearBuffer which) {
    return as_cuda(backend)->scratch.linear.buffers[which];
}

static inline Tensor buffer_tensor(const Backend *backend, LinearBuffer which, Format format,
                                   int64_t rows, int64_t cols) {
    return (Tensor){.data = buffer(backend, which),
                    .format = format,
                    .rows = rows,
                    .cols = cols,
                    .stride = cols};
}

static inline Tensor with_scales(Tensor tensor, float *row_scales) {
    tensor.row_scales = row_scales;
    return tensor;
}

// linear.c

// W in the format recipe.params. The scales of an 8-bit copy include alpha.
typedef struct {
    Tensor by_row;    // [padded out, in]
    Tensor by_column; // [in, padded out]; only if 8-bit, and for the backward pass
    Tensor outliers;  // [padded out, OUTLIER_CHANNELS], without alpha; only if they are kept
} Packed;

Packed cuda_packed_of(const Weight *weight);

// Finds the peaks of a tensor's columns, and returns the buffer that holds them.
const float *cuda_peaks_in(Backend *backend, LinearBuffer which, const Tensor *tensor,
                           const RowPlan *plans, bool one_scale);

// product.c

// A tensor's values in a wide format, padded to `cols`: where they lie, if cuBLASLt can read them
// there, and otherwise in `spare`.
Tensor cuda_values_in(Backend *backend, Format format, Tensor tensor, int64_t cols,
                      LinearBuffer spare);

// left * w^T, or left * w if `w_transposed`, for a packed copy of the weight. Returns a product
// (ops/linear.h), with any padding of `w`. `offered` may be absent but for its format.
Tensor cuda_multiply_by_weight(Backend *backend, const Weight *weight, Tensor left, Tensor w,
                               bool w_transposed, Tensor offered);

// Sets or adds to the fp32 matmul.out, which may lack the last of the product's rows.
void cuda_multiply_into(Backend *backend, Matmul matmul);
