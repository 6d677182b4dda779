// cuBLASLt's matmul as its manual and its release notes define it: which problems it takes, and
// what it computes.
#pragma once

#include <cublasLt.h>

namespace doubles {

// Column-major.
struct Layout {
    cudaDataType type;
    int64_t rows, cols, ld;

    size_t element_bytes() const;
    size_t span_bytes() const;
};

struct Description {
    cublasComputeType_t compute_type;
    cudaDataType scale_type;
    int32_t a_operation, b_operation;
};

// D = alpha * op(A) * op(B) + beta * D
struct Gemm {
    Description description;
    Layout a, b, d;
};

int64_t terms_of(const Gemm &gemm);

cublasStatus_t check_gemm(const Gemm &gemm, int capability);

// The value of alpha or beta.
double read_scalar(const Gemm &gemm, const void *scalar);

// Takes only the first `terms` of each sum.
void compute_gemm(const Gemm &gemm, int capability, int64_t terms, double alpha, const void *a,
                  const void *b, double beta, void *d);

} // namespace doubles
