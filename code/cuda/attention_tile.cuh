// How tiles lie in shared memory, and how their elements are dealt to the lanes of a warp.
#pragma once

#include "cuda/attention_problem.cuh"

namespace attention {

// A warp has 16 rows. As in an mma's result, lane 4g + t holds part of rows g and g + 8: of every
// eight columns, 2t and 2t + 1. So four neighbouring lanes, a quad, hold two whole rows.
constexpr int WARP_ROWS = 16;
constexpr int LANE_ROWS = 2;
constexpr int QUAD = 4;

template <int COLUMNS> using LaneRow = float[COLUMNS / QUAD];
template <int COLUMNS> using LaneTile = LaneRow<COLUMNS>[LANE_ROWS];

INLINE int lane() {
    return (int)threadIdx.x % WARP_LANES;
}

// The next two count from the block's first row.
INLINE int warp_first_row() {
    return (int)threadIdx.x / WARP_LANES * WARP_ROWS;
}

INLINE int lane_row(int i) {
    return warp_first_row() + lane() / QUAD + 8 * i;
}

// The column of element j of a LaneRow, for lane t of the quad.
INLINE int lane_column(int j, int t = lane() % QUAD) {
    return 8 * (j / 2) + 2 * t + j % 2;
}

template <int N>
INLINE void scale_rows(float (&tile)[LANE_ROWS][N], const float (&factors)[LANE_ROWS]) {
#pragma unroll
    for (int j = 0; j < N; j++) {
        tile[0][j] *= factors[0];
        tile[1][j] *= factors[1];
    }
}

// Both give the whole quad the same result.
INLINE float quad_sum(float x) {
    return reduce_run(x, QUAD * CHUNK, [](float a, float b) { return a + b; });
}

INLINE float quad_max(float x) {
    return reduce_run(x, QUAD * CHUNK, [](float a, float b) { return max_or_nan(a, b); });
}

// One head of some tokens, a row each, in chunks of 16 bytes.
//
// The banks of shared memory serve 8 chunks at once. Copies come 8 chunks along a row, and ldmatrix
// takes one chunk of 8 rows. An exclusive or of the chunk's number with the row's spreads both
// kinds of access over all the banks, without padding.
template <int ROWS_, int ROW_BYTES> struct Tile {
    static constexpr int ROWS = ROWS_;
    static constexpr int CHUNKS = ROW_BYTES / 16; // in a row
    static constexpr int SPREAD = CHUNKS < 8 ? CHUNKS : 8;

    uint4 chunks[ROWS][CHUNKS];

    static INLINE int swizzled(int row, int chunk) {
        return chunk ^ (int)((unsigned)row % 8 / (8 / SPREAD));
    }

    INLINE uint4 *at(int row, int chunk) {
        return &chunks[row][swizzled(row, chunk)];
    }

    INLINE const uint4 *at(int row, int chunk) const {
        return &chunks[row][swizzled(row, chunk)];
    }
};

// Finished sums, on their way from the lanes that made them to whole chunks of a tensor's row.
template <int ROWS, int WIDTH> struct Results {
    template <int N> struct alignas(4 * N) Run { float at[N]; };

    float values[ROWS][WIDTH];

    // Sums arrive 4 from each of two rows or 2 from each of four, and leave as every second 4 of
    // one row. This swizzle keeps all three patterns off each other's banks.
    template <int N> INLINE Run<N> *run(int row, int column) {
        const int swizzle = row % 2 * 16 + row / 2 % 2 * 8 + column / 32 % 2 * 4;
        return reinterpret_cast<Run<N> *>(&values[row][column ^ swizzle]);
    }

    // The lanes of a quad hold runs of N neighbouring sums by turns.
    template <int N> INLINE void put(int row, const LaneRow<WIDTH> &sums, float factor) {
#pragma unroll
        for (int first = 0; first < WIDTH / QUAD; first += N) {
            Run<N> products;
#pragma unroll
            for (int e = 0; e < N; e++) {
                products.at[e] = factor * sums[first + e];
            }
            store_shared(run<N>(row, QUAD * first + lane() % QUAD * N), products);
        }
    }

    INLINE Chunk take(int row, int column) {
        const Run<4> halves[2] = {load_shared(run<4>(row, column)),
                                  load_shared(run<4>(row, column + 4))};
        return chunk_of([&](int i) { return halves[i / 4].at[i % 4]; });
    }
};

} // namespace attention
