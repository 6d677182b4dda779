// cuBLASLt's matmul as its manual defines it: which problems it takes, and what it computes.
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

cublasStatus_t check_gemm(const Gemm &gemm, int capability);

// The value of alpha or beta.
double read_scalar(const Gemm &gemm, const void *scalar);

void compute_gemm(const Gemm &gemm, double alpha, const void *a, const void *b, double beta,
                  void *d);

} // namespace doubles
