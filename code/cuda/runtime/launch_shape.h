// What launch.cuh and its twin in the tests have in common.
#pragma once

#include <cuda_runtime_api.h>

constexpr int WARP_LANES = 32;
constexpr unsigned ALL_LANES = 0xffffffffU;

struct LaunchShape {
    dim3 grid, block;
    size_t shared_bytes; // dynamic
    cudaStream_t stream;
};

// Lets an array type stand before a name.
template <typename T> using TypeOf = T;
