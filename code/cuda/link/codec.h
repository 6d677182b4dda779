// The launchers of dist/codec.h's kernels. A failure is left for cudaGetLastError.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "dist/codec.h"

// Loads the kernels now. Left to a first launch, that may wait for a collective that is running.
cudaError_t cuda_codec_prepare(void);

void cuda_encode(cudaStream_t stream, const Encode *op);
void cuda_decode(cudaStream_t stream, const Decode *op);
void cuda_blend(cudaStream_t stream, const Blend *op);

#ifdef __cplusplus
}
#endif
