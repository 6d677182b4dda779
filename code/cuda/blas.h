// cuBLASLt, loaded at run time so that the program starts on a machine without it.
#pragma once

#include "base/error.h"

#include <cublasLt.h>

#define BLAS_FUNCTIONS(EACH)                                                                       \
    EACH(cublasLtCreate)                                                                           \
    EACH(cublasLtDestroy)                                                                          \
    EACH(cublasLtGetStatusName)                                                                    \
    EACH(cublasLtGetProperty)                                                                      \
    EACH(cublasLtMatmul)                                                                           \
    EACH(cublasLtMatmulAlgoConfigGetAttribute)                                                     \
    EACH(cublasLtMatmulAlgoGetHeuristic)                                                           \
    EACH(cublasLtMatmulDescCreate)                                                                 \
    EACH(cublasLtMatmulDescDestroy)                                                                \
    EACH(cublasLtMatmulDescSetAttribute)                                                           \
    EACH(cublasLtMatmulPreferenceCreate)                                                           \
    EACH(cublasLtMatmulPreferenceDestroy)                                                          \
    EACH(cublasLtMatmulPreferenceSetAttribute)                                                     \
    EACH(cublasLtMatrixLayoutCreate)                                                               \
    EACH(cublasLtMatrixLayoutDestroy)

// A pointer to each function, under its own name and with the header's own type.
typedef struct {
#define DECLARE(name) __typeof__(name) *(name);
    BLAS_FUNCTIONS(DECLARE)
#undef DECLARE
} Blas;

// The library stays loaded until the program ends.
Status blas_load(Blas *blas);
