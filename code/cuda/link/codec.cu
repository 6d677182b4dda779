// Compression for the exchange between ranks. A warp encodes a block, and a thread decodes a value.
#include "cuda/link/codec.h"

#include "base/size.h"
#include "cuda/runtime/launch.cuh"

constexpr int CODEC_THREADS = 256;
constexpr int LANE_VALUES = BLOCK_VALUES / BLOCK_LANES;
static_assert(BLOCK_LANES == WARP_LANES, "a warp folds a block's measure as the host does");

static __device__ __forceinline__ int64_t thread_number() {
    return (int64_t)blockIdx.x * CODEC_THREADS + threadIdx.x;
}

// The whole warp calls this, each lane for the value after its neighbour's.
static __device__ __forceinline__ void write_code(Compression kind, uint8_t *codes, int index,
                                                  uint32_t code) {
    if (kind == COMPRESS_SIGN) {
        const unsigned signs = __ballot_sync(ALL_LANES, code != 0);
        if (index % 8 == 0) {
            codes[index / 8] = (uint8_t)(signs >> index % WARP_LANES);
        }
    } else if (kind == COMPRESS_INT8) {
        codes[index] = (uint8_t)code;
    } else {
        reinterpret_cast<uint16_t *>(codes)[index] = (uint16_t)code;
    }
}

static __global__ void encode_kernel(const Encode op) {
    const Compression kind = op.kind;
    const int64_t block = thread_number() / WARP_LANES;
    const int lane = (int)threadIdx.x % WARP_LANES;
    if (block >= op.blocks) {
        return;
    }
    float values[LANE_VALUES];
    float measure = 0;
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++) {
        values[i] = encode_input(kind, &op, block, i * WARP_LANES + lane);
        measure = measures_join(kind, measure, fabsf(values[i]));
    }
    for (int half = WARP_LANES / 2; half > 0; half /= 2) {
        measure = measures_join(kind, measure, __shfl_xor_sync(ALL_LANES, measure, half));
    }
    const Scale scale = block_scale(kind, measure);
    const uint32_t key = encode_key(&op, block);
    uint8_t *bytes = op.codes + block * block_bytes(kind);
    if (lane == 0) {
        block_write_scale(kind, bytes, scale.to_value);
    }
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++) {
        const int index = i * WARP_LANES + lane;
        const uint32_t code = value_encode(kind, scale, values[i], key, index);
        write_code(kind, bytes + block_scale_bytes(kind), index, code);
        if (op.error != nullptr) {
            op.error[block * BLOCK_VALUES + index] =
                values[i] - value_decode(kind, scale.to_value, code);
        }
    }
}

static __global__ void decode_kernel(const Decode op) {
    const int64_t at = thread_number();
    if (at < op.count) {
        const uint8_t *block = op.codes + at / BLOCK_VALUES * block_bytes(op.kind);
        op.values[at] = block_read_value(op.kind, block, (int)(at % BLOCK_VALUES));
    }
}

static __global__ void blend_kernel(const Blend op) {
    if (thread_number() < op.count) {
        blend_value(&op, thread_number());
    }
}

static LaunchShape covering(int64_t threads, cudaStream_t stream) {
    return {(unsigned)ceil_div(threads, CODEC_THREADS), CODEC_THREADS, 0, stream};
}

cudaError_t cuda_codec_prepare() {
    cudaError_t error = allow_shared_bytes(encode_kernel, 0);
    error = error == cudaSuccess ? allow_shared_bytes(decode_kernel, 0) : error;
    return error == cudaSuccess ? allow_shared_bytes(blend_kernel, 0) : error;
}

void cuda_encode(cudaStream_t stream, const Encode *op) {
    launch(encode_kernel, covering(op->blocks * WARP_LANES, stream), *op);
}

void cuda_decode(cudaStream_t stream, const Decode *op) {
    launch(decode_kernel, covering(op->count, stream), *op);
}

void cuda_blend(cudaStream_t stream, const Blend *op) {
    launch(blend_kernel, covering(op->count, stream), *op);
}
