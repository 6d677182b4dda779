// Products of a matrix and a vector, as in decoding one token.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "cuda/matmul/matmul.h"

// Takes any Matmul, but is fast only if `out` has one row or column. It sums in int32 or fp32, also
// under `fp16_sums`. A failure is left for cudaGetLastError.
void cuda_matvec(cudaStream_t stream, const Matmul *matmul);

#ifdef __cplusplus
}
#endif
