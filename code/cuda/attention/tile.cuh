// How tiles lie in shared memory, and how their elements are dealt to the lanes of a warp.
#pragma once

#include "cuda/attention/problem.cuh"

namespace attention {

// A warp has 16 rows. As in an mma's result, lane 4g + t holds part of rows g and g + 8: of every
// eight columns, 2t and 2t + 1. So four neighbouring lanes, a quad, hold two whole rows.
constexpr int WARP_ROWS = 16;
constexpr int LANE_ROWS = 2;
constexpr int QUAD = 4;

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

// The column of a lane's element j of a row, for lane t of the quad.
INLINE int lane_column(int j, int t = lane() % QUAD) {
    return 8 * (j / 2) + 2 * t + j % 2;
}

// Widths are multiples of 32, so in an unrolled loop all the columns of 32 can share one test.
INLINE bool within_width(int column, int width) {
    return column / 32 * 32 < width;
}

// A number for each of a lane's rows.
struct PerRow {
    float at[LANE_ROWS];

    INLINE float operator[](int i) const {
        return at[i];
    }
};

// The one of formula(i).
template <typename Formula> INLINE PerRow per_row(Formula formula) {
    return {{formula(0), formula(1)}};
}

// A lane's part of a warp's tile, in registers.
template <int COLUMNS> struct Fragment {
    static constexpr int PER_ROW = COLUMNS / QUAD;

    float at[LANE_ROWS][PER_ROW];

    // The fragment of formula(i, j).
    template <typename Formula> static INLINE Fragment of(Formula formula) {
        Fragment fragment;
#pragma unroll
        for (int j = 0; j < PER_ROW; j++) {
            fragment.at[0][j] = formula(0, j);
            fragment.at[1][j] = formula(1, j);
        }
        return fragment;
    }

    INLINE Fragment operator+(const Fragment &other) const {
        return of([&](int i, int j) { return at[i][j] + other.at[i][j]; });
    }

    INLINE Fragment operator*(const Fragment &other) const {
        return of([&](int i, int j) { return at[i][j] * other.at[i][j]; });
    }

    INLINE Fragment operator*(const PerRow &factors) const {
        return of([&](int i, int j) { return at[i][j] * factors[i]; });
    }

    // Folds the lane's own elements of each row into `start`.
    template <typename Combine> INLINE PerRow fold(PerRow start, Combine combine) const {
#pragma unroll
        for (int j = 0; j < PER_ROW; j++) {
            start = per_row([&](int i) { return combine(start[i], at[i][j]); });
        }
        return start;
    }
};

// These two combine what the lanes of a quad have, and give them all the result.
INLINE PerRow quad_sum(const PerRow &x) {
    const auto add = [](float a, float b) { return a + b; };
    return per_row([&](int i) { return reduce_run(x[i], QUAD * CHUNK, add); });
}

INLINE PerRow quad_max(const PerRow &x) {
    const auto larger = [](float a, float b) { return max_or_nan(a, b); };
    return per_row([&](int i) { return reduce_run(x[i], QUAD * CHUNK, larger); });
}

// One head of some tokens, a row each, in chunks of 16 bytes.
//
// The banks of shared memory serve 8 chunks at once. Copies come 8 chunks along a row, and ldmatrix
// takes one chunk of 8 rows. An exclusive or of the chunk's number with the row's spreads both
// kinds of access over all the banks, without padding.
template <int ROWS_, int ROW_BYTES> struct alignas(128) Tile {
    static constexpr int ROWS = ROWS_;
    static constexpr int CHUNKS = ROW_BYTES / 16; // in a row
    static constexpr int SPREAD = CHUNKS < 8 ? CHUNKS : 8;

    uint4 chunks[ROWS][CHUNKS];

    INLINE uint4 *at(int row, int chunk) {
        return &chunks[row][chunk ^ swizzle(row)];
    }

    // Counts from a corner, whose row is a multiple of 8 and whose chunk shares no bit with
    // `chunk`. Kept apart like this, most of a constant corner folds into the instruction.
    INLINE const uint4 *at(int row, int chunk, int corner_row = 0, int corner_chunk = 0) const {
        const int within = chunk ^ swizzle(row) ^ corner_chunk % SPREAD;
        return &chunks[row][within] + (corner_row * CHUNKS + corner_chunk / SPREAD * SPREAD);
    }

    static INLINE int swizzle(int row) {
        return (row & 7) / (8 / SPREAD);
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
    template <int N> INLINE void put(int row, const float (&sums)[WIDTH / QUAD]) {
#pragma unroll
        for (int first = 0; first < WIDTH / QUAD; first += N) {
            Run<N> neighbours;
#pragma unroll
            for (int e = 0; e < N; e++) {
                neighbours.at[e] = sums[first + e];
            }
            store_shared(run<N>(row, QUAD * first + lane() % QUAD * N), neighbours);
        }
    }

    INLINE Chunk take(int row, int column) {
        const Run<4> halves[2] = {load_shared(run<4>(row, column)),
                                  load_shared(run<4>(row, column + 4))};
        return chunk_of([&](int i) { return halves[i / 4].at[i % 4]; });
    }
};

} // namespace attention
