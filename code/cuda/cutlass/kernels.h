// cutlass_multiply for each family of cards. A build has only those of its architectures.
#pragma once

#include "cuda/cutlass/gemm.h"

#ifdef __cplusplus
extern "C" {
#endif

const char *cutlass_multiply_sm80(const Int8Gemm *gemm, cudaStream_t stream); // 8.x and 12.x
const char *cutlass_multiply_sm90(const Int8Gemm *gemm, cudaStream_t stream); // 9.0 alone

#ifdef __cplusplus
}
#endif
