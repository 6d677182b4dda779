#include "cuda/cutlass/gemm.h"

int cutlass_version(void) {
    return 0;
}

const char *cutlass_multiply(int capability, const Int8Gemm *gemm, cudaStream_t stream) {
    (void)capability, (void)gemm, (void)stream;
    cudaGetLastError();
    return "this octet was built without it";
}
