// Launches and shared memory. With ptx.cuh this is all of CUDA's syntax that a host compiler cannot
// read: the tests put twins in place of the two headers, and run the same kernels on the CPU.
#pragma once

#include "cuda/runtime/launch_shape.h"

#include <cuda_runtime.h>

// Enqueues a kernel. A failure is left for cudaGetLastError.
template <typename... Parameters, typename... Arguments>
static void launch(void (*kernel)(Parameters...), const LaunchShape &shape,
                   const Arguments &...arguments) {
    kernel<<<shape.grid, shape.block, shape.shared_bytes, shape.stream>>>(arguments...);
}

// A kernel needs this once before it is launched with more than 48 KB of shared memory.
template <typename... Parameters>
static cudaError_t allow_shared_bytes(void (*kernel)(Parameters...), size_t bytes) {
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)bytes);
}

// Declares a variable in shared memory, aligned to 16 bytes: `SHARED(tile, float[32][33]);`.
#define SHARED(name, ...) __shared__ __align__(16) TypeOf<__VA_ARGS__> name

// The launch's `shared_bytes`, aligned to 128.
template <typename T> __device__ __forceinline__ T *dynamic_shared() {
    extern __shared__ __align__(128) unsigned char dynamic_shared_bytes[];
    return reinterpret_cast<T *>(dynamic_shared_bytes);
}
