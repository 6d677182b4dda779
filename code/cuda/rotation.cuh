// The first two steps of ops/quantizer.h, on the chunks of a row that a block sweeps.
#pragma once

#include "cuda/row_block.cuh"

// num/rotation.h on the run that holds this thread's chunk. The whole warp calls this together: the
// first rounds pair values within a chunk, and the others pair the chunks of neighbouring lanes.
DEVICE Chunk rotated(Chunk values) {
    constexpr int RUN_LANES = ROTATION_RUN / CHUNK;
    const int lane = (int)threadIdx.x % RUN_LANES;
    values = chunk_of([&](int i) { return values.at[i] * rotation_factor(lane * CHUNK + i); });
#pragma unroll
    for (int distance = 1; distance < CHUNK; distance *= 2) {
        values = chunk_of([&](int i) {
            return values.at[i ^ distance] + ((i & distance) != 0 ? -values.at[i] : values.at[i]);
        });
    }
#pragma unroll
    for (int distance = 1; distance < RUN_LANES; distance *= 2) {
        const float sign = (lane & distance) != 0 ? -1.0F : 1.0F;
        values = chunk_of([&](int i) {
            return fmaf(values.at[i], sign, __shfl_xor_sync(ALL_LANES, values.at[i], distance));
        });
    }
    return values;
}

// The chunk that starts at `col`, with zeros in the outlier channels.
DEVICE Chunk without(const Outliers &outliers, const Chunk &values, int col) {
    unsigned mask = 0;
#pragma unroll
    for (int i = 0; i < OUTLIER_CHANNELS; i++) {
        const unsigned place = (unsigned)(outliers.channels[i] - col);
        mask |= place < CHUNK ? 1U << place : 0;
    }
    return chunk_of([&](int i) { return (mask >> i & 1) != 0 ? 0 : values.at[i]; });
}

// The block's first warp fetches a channel in each lane, and hands them on in chunks.
DEVICE void copy_outliers(const Outliers &outliers, const Row &from, const Row &to) {
    if (threadIdx.x >= WARP_LANES) {
        return;
    }
    const int lane = (int)threadIdx.x;
    int channel = 0;
#pragma unroll
    for (int i = 0; i < OUTLIER_CHANNELS; i++) {
        channel = lane == i ? outliers.channels[i] : channel;
    }
    const Chunk around = load(from, channel / CHUNK * CHUNK);
    float value = 0;
    EACH_IN_CHUNK(i) {
        value = channel % CHUNK == i ? around.at[i] : value;
    }
    const int col = lane * CHUNK;
    store(to, col,
          chunk_of([&](int i) { return __shfl_sync(ALL_LANES, value, (col + i) % WARP_LANES); }));
}
