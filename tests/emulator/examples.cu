#include "emulator/examples.h"

#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/ptx.cuh"

namespace {

const LaunchShape ONE_BLOCK = {1, EXAMPLE_THREADS, 0, nullptr};

__global__ void reverse(int32_t *out, bool with_barrier) {
    SHARED(numbers, int32_t[EXAMPLE_THREADS]);
    numbers[threadIdx.x] = (int32_t)threadIdx.x;
    if (with_barrier) {
        __syncthreads();
    }
    out[threadIdx.x] = numbers[EXAMPLE_THREADS - 1 - threadIdx.x];
}

__global__ void warp_sums(int32_t *out) {
    auto sum = (int32_t)threadIdx.x;
    for (int flipped = 1; flipped < WARP_LANES; flipped *= 2) {
        sum += __shfl_xor_sync(ALL_LANES, sum, flipped);
    }
    out[threadIdx.x] = sum;
}

__global__ void copy(int32_t *out, const int32_t *in, bool with_wait) {
    SHARED(chunks, int4[EXAMPLE_THREADS]);
    copy_async(&chunks[threadIdx.x], &in[4 * threadIdx.x]);
    if (with_wait) {
        wait_for_copies();
    }
    out[threadIdx.x] = chunks[threadIdx.x].x;
    wait_for_copies();
}

__global__ void strided_store(int stride_words) {
    SHARED(words, int32_t[EXAMPLE_THREADS * WARP_LANES]);
    store_shared(&words[threadIdx.x * stride_words], 1);
}

__global__ void make_mistake(Mistake mistake, uint4 *memory) {
    SHARED(chunks, uint4[EXAMPLE_THREADS]);
    if (mistake == MISTAKE_BARRIER_IN_BRANCH && threadIdx.x < WARP_LANES) {
        __syncthreads();
    } else if (mistake == MISTAKE_SHUFFLE_IN_BRANCH && threadIdx.x % 2 == 0) {
        __shfl_xor_sync(ALL_LANES, 0, 2);
    } else if (mistake == MISTAKE_MISALIGNED_LOAD) {
        chunks[threadIdx.x] = *reinterpret_cast<uint4 *>(&memory->z);
    } else if (mistake == MISTAKE_FORGOTTEN_COPY) {
        copy_async(&chunks[threadIdx.x], memory);
    } else if (mistake == MISTAKE_SHARED_OVERRUN) {
        store_shared(chunks + threadIdx.x + 1, *memory);
    }
}

} // namespace

void example_reverse(int32_t *out, int with_barrier) {
    launch(reverse, ONE_BLOCK, out, with_barrier != 0);
}

void example_warp_sums(int32_t *out) {
    launch(warp_sums, ONE_BLOCK, out);
}

void example_copy(int32_t *out, const int32_t *in, int with_wait) {
    launch(copy, ONE_BLOCK, out, in, with_wait != 0);
}

void example_strided_store(int stride_words) {
    launch(strided_store, ONE_BLOCK, stride_words);
}

void example_mistake(Mistake mistake) {
    uint4 memory[2] = {};
    LaunchShape shape = ONE_BLOCK;
    shape.grid.x = mistake == MISTAKE_EMPTY_GRID ? 0 : 1;
    shape.block.y = mistake == MISTAKE_HUGE_BLOCK ? 9 : 1;
    shape.shared_bytes = mistake == MISTAKE_SHARED_NOT_ALLOWED ? 49 << 10 : 0;
    launch(make_mistake, shape, mistake, &memory[0]);
}
