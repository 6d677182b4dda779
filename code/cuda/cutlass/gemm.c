// Picks the card's kernels among those that were built, which CMakeLists.txt names.
#include "cuda/cutlass/kernels.h"

#include <stddef.h>

typedef const char *Multiply(const Int8Gemm *gemm, cudaStream_t stream);

static Multiply *kernels_for(int capability) {
#ifdef OCTET_CUTLASS_SM90
    if (capability == 90) {
        return cutlass_multiply_sm90;
    }
#endif
#ifdef OCTET_CUTLASS_SM80
    if (capability != 90) {
        return cutlass_multiply_sm80;
    }
#endif
    (void)capability;
    return NULL;
}

int cutlass_version(void) {
    return OCTET_CUTLASS_VERSION;
}

const char *cutlass_multiply(int capability, const Int8Gemm *gemm, cudaStream_t stream) {
    Multiply *multiply = kernels_for(capability);
    const char *absent = cutlass_version() == 0
                             ? "this octet was built without it"
                             : "this card was not in the build's CMAKE_CUDA_ARCHITECTURES";
    const char *refusal = multiply != NULL ? multiply(gemm, stream) : absent;
    cudaGetLastError();
    return refusal;
}
