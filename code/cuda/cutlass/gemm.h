// CUTLASS's int8 matmuls, which apply their operands' scales as they write the product. This header
// includes none of octet's, whose Tensor would clash with CuTe's.
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { GEMM_WRITES_BF16, GEMM_WRITES_FP32, GEMM_ADDS_TO_FP32 } GemmOutput;

// out[i][j] (+)= (sum over k of left[i][k] * right[j][k]) * left_scales[i] * right_scales[j] *
// alpha
//
// The sum is exact, and must fit in int32. `cols` and `terms` are multiples of 16. `right_scales`
// and every row of a matrix start on 16 bytes.
typedef struct {
    int rows, cols, terms;
    const int8_t *left, *right;
    void *out;
    int64_t left_stride, right_stride, out_stride; // in elements
    const float *left_scales, *right_scales;
    float alpha;
    GemmOutput output;
} Int8Gemm;

// Such as 420 for 4.2.0; 0 if the program was built without CUTLASS.
int cutlass_version(void);

// Enqueues the product on the thread's device, which has that compute capability, and returns NULL.
// Or else it enqueues nothing, and returns the reason. Either way it clears cudaGetLastError.
const char *cutlass_multiply(int capability, const Int8Gemm *gemm, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
