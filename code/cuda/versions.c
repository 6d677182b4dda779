#include "cuda/backend.h"

#include "cuda/cudnn/sdpa.h"
#include "cuda/cutlass/gemm.h"
#include "cuda/link/collectives.h"
#include "cuda/matmul/blas.h"

#include <stdio.h>

typedef struct {
    char text[40];
} Version;

// From 1000 * major + 10 * minor.
static Version cuda_version(int number) {
    Version version;
    snprintf(version.text, sizeof version.text, "%d.%d", number / 1000, number % 1000 / 10);
    return version;
}

static Version three_part_version(int major, int minor, int patch) {
    Version version;
    snprintf(version.text, sizeof version.text, "%d.%d.%d", major, minor, patch);
    return version;
}

void cuda_list_versions(void (*note)(void *context, const char *name, const char *version),
                        void *context) {
    int driver = 0;
    if (cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0) {
        note(context, "cuda_driver", cuda_version(driver).text);
    }
    note(context, "cuda_runtime", cuda_version(CUDART_VERSION).text);

    Blas blas;
    int major = 0;
    int minor = 0;
    int patch = 0;
    if (blas_load(&blas) == STATUS_OK &&
        blas.cublasLtGetProperty(MAJOR_VERSION, &major) == CUBLAS_STATUS_SUCCESS &&
        blas.cublasLtGetProperty(MINOR_VERSION, &minor) == CUBLAS_STATUS_SUCCESS &&
        blas.cublasLtGetProperty(PATCH_LEVEL, &patch) == CUBLAS_STATUS_SUCCESS) {
        note(context, "cublaslt", three_part_version(major, minor, patch).text);
    }
    const int cutlass = cutlass_version();
    if (cutlass > 0) {
        note(context, "cutlass",
             three_part_version(cutlass / 100, cutlass / 10 % 10, cutlass % 10).text);
    }
    int cudnn;
    if (sdpa_load(&cudnn) == STATUS_OK) {
        note(context, "cudnn",
             three_part_version(cudnn / 10000, cudnn / 100 % 100, cudnn % 100).text);
    }
    const int nccl = nccl_version();
    if (nccl > 0) {
        note(context, "nccl", three_part_version(nccl / 10000, nccl / 100 % 100, nccl % 100).text);
    }
}
