// The walk that every tiled attention kernel makes. A block keeps some tokens of one side, its
// rows, and sweeps over tiles of those tokens of the other side that they can see, its columns.
//
// An Engine does the multiplying. attention_plain.cu and attention_mma.cu each define one, with
//
//     WIDTH, ROW_BYTES    of a head: in elements, and as it lies in a Tile
//     WARPS               in a block
//     FETCH_WIDTH         the elements that a thread fetches at once
//     SUM_RUN             how many neighbouring sums a lane holds
//     columns(backward)   in a tile
//     format(shape)       the shape's, as a constant if it can be
//     fetch, fetch_token  start bringing part of a row, or a Token, into shared memory
//     await               waits for the thread's fetches
//     multiply            result = rows * columns^T
//     accumulate          sums = carries * sums + rounded(left) * columns
#pragma once

#include "cuda/attention_tile.cuh"

namespace attention {

// Tokens first..end-1 of a sequence, which may be none.
struct Range {
    int first, end;
};

// The tokens of the other side that a token meets. Neither end falls as the token advances.
template <Role ROLE> INLINE Range visible_range(const Problem &problem, int sequence, int token) {
    const AttentionShape &shape = problem.shape;
    const int32_t *starts = problem.starts + sequence * shape.length;
    if constexpr (ROLE == QUERIES) {
        const KeyRange keys = attention_visible(&shape, shape.past + token, starts[token]);
        return {(int)keys.first, (int)keys.end};
    } else {
        const int beside = token - (int)shape.past; // the query at the key's position
        const int first = max(beside + (shape.sees_self ? 0 : 1), 0);
        int end = shape.window < shape.length - beside ? beside + (int)shape.window + 1
                                                       : (int)shape.length;
        // Drop the queries of later documents. Mostly there are none, so try the last one first.
        for (int low = first, probe = end - 1; low < end; probe = (low + end) / 2) {
            if (starts[probe] > token) {
                end = probe;
            } else {
                low = probe + 1;
            }
        }
        return {first, end};
    }
}

template <typename Engine> constexpr int BLOCK_THREADS = WARP_LANES *Engine::WARPS;

template <typename Engine, Role ROLE, bool BACKWARD> class Sweep {
  public:
    static constexpr Role OTHER = ROLE == QUERIES ? KEYS : QUERIES;
    static constexpr int THREADS = BLOCK_THREADS<Engine>;
    static constexpr int ROWS = Engine::WARPS * WARP_ROWS;
    static constexpr int COLUMNS = Engine::columns(BACKWARD);

    // One tile of columns. There are two stages: one fills while the other is read.
    struct Stage {
        Tile<COLUMNS, Engine::ROW_BYTES> operands[OPERANDS];
        Token tokens[COLUMNS];
    };

    struct Tiles {
        Tile<ROWS, Engine::ROW_BYTES> rows[BACKWARD ? OPERANDS : 1];
        Stage stages[2];
    };

    union Shared {
        Tiles tiles;
        Results<ROWS, Engine::WIDTH> results; // once the sweep is over
    };

    // Where a sweep stands. A key's columns are the queries of each head of its group in turn.
    struct Step {
        int pass, head, column;
    };

    static LaunchShape grid(const Problem &problem, cudaStream_t stream) {
        const Side &side = problem.sides[ROLE];
        const int64_t blocks = problem.shape.sequences * side.heads * blocks_per_head(side);
        return {(unsigned)blocks, THREADS, sizeof(Shared), stream};
    }

    const Problem &problem;
    const Format format;

    INLINE explicit Sweep(const Problem &to_solve)
        : problem(to_solve), format(Engine::format(to_solve.shape)) {
        // The blocks of a head are neighbours, to share the cache, and the longest sweep is first.
        const unsigned blocks = blocks_per_head(side());
        const unsigned rank = blockIdx.x % blocks;
        first_row_ = (int)(ROLE == QUERIES ? blocks - 1 - rank : rank) * ROWS;
        head_ = (int)(blockIdx.x / blocks) % side().heads;
        sequence_ = (int)(blockIdx.x / blocks) / side().heads;

        fetch_tile(tiles().rows[SCORING], side(), SCORING, head_, first_row_);
        if constexpr (BACKWARD) {
            fetch_tile(tiles().rows[CARRIED], side(), CARRIED, head_, first_row_);
        }
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            visible_[i] = range_of(lane_row(i));
            const bool known = has_tokens(format, ROLE, BACKWARD);
            row_tokens_[i] = known ? side().tokens[token_index(i)] : Token{{1, 1}, 0, 0};
        }
    }

    // Calls visit(stage, step) for each tile that the warp can see, `passes` times over.
    template <typename Visit> INLINE void run(int passes, Visit visit) {
        const Range block = {range_of(0).first, range_of(ROWS - 1).end};
        const Range warp = warp_range();
        const int first_column = block.first / COLUMNS * COLUMNS;
        Step next = {block.first < block.end ? 0 : passes, 0, first_column};
        if (next.pass < passes) {
            fetch_stage(tiles().stages[0], next);
        }
        for (int stage = 0; next.pass < passes; stage ^= 1) {
            const Step step = next;
            next = after(step, {first_column, block.end});
            Engine::await();
            __syncthreads(); // this stage is full, and no warp still reads the other
            if (next.pass < passes) {
                fetch_stage(tiles().stages[stage ^ 1], next);
            }
            if (step.column < warp.end && step.column + COLUMNS > warp.first) {
                visit(tiles().stages[stage], step);
            }
        }
        Engine::await(); // for the rows, if there were no columns
    }

    INLINE const Token &row_token(int i) const {
        return row_tokens_[i];
    }

    INLINE Token column_token(const Stage &stage, int j) const {
        const bool known = has_tokens(format, OTHER, BACKWARD);
        return known ? load_shared(&stage.tokens[lane_column(j)]) : Token{{1, 1}, 0, 0};
    }

    // From a token's codes to its values.
    INLINE float scale(const Token &token, Operand operand) const {
        return format_is_scaled(format) ? token.scales[operand] : 1;
    }

    // Each row's operand times each column's, in codes.
    INLINE void multiply(LaneTile<COLUMNS> &result, const Stage &stage, Operand operand) const {
        Engine::multiply(result, tiles().rows[operand], stage.operands[operand]);
    }

    // The scores over ln 2, and minus infinity where they are masked.
    INLINE void score(LaneTile<COLUMNS> &scores, const Stage &stage, Step step) const {
        multiply(scores, stage, SCORING);
        const AttentionShape &shape = problem.shape;
        const float slope = ROLE == QUERIES ? shape.slope : -shape.slope; // along a row
        const int column = step.column + lane_column(0);
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            const float factor = shape.scale * LOG2_E * scale(row_token(i), SCORING);
            const int diagonal =
                token_of(lane_row(i)) + (ROLE == QUERIES ? 1 : -1) * (int)shape.past;
            const float bias = slope * (float)(column - diagonal);
#pragma unroll
            for (int j = 0; j < COLUMNS / QUAD; j++) {
                const float dot = scores[i][j] * scale(column_token(stage, j), SCORING);
                scores[i][j] = fmaf(dot, factor, fmaf(slope, (float)lane_column(j, 0), bias));
            }
        }
        if (step.column < visible_[1].first || step.column + COLUMNS > visible_[0].end) {
            mask(scores, column);
        }
    }

    INLINE bool has_row(int i) const {
        return first_row_ + lane_row(i) < side().length;
    }

    // Of a lane's row, in the side's tokens and in log_sums.
    INLINE int64_t token_index(int i) const {
        return tensor_row(side(), first_row_ + lane_row(i)) * side().heads + head_;
    }

    // Writes the block's rows of a result: each lane's sums, times a factor for each of its rows.
    INLINE void write(Operand result, const LaneTile<Engine::WIDTH> &sums,
                      const float (&factors)[LANE_ROWS]) const {
        auto &results = dynamic_shared<Shared>()->results;
        __syncthreads(); // no warp still reads this memory
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            results.template put<Engine::SUM_RUN>(lane_row(i), sums[i], factors[i]);
        }
        __syncthreads(); // the results are all there
        constexpr int ROW_THREADS = Engine::WIDTH / CHUNK;
        const int column = (int)threadIdx.x % ROW_THREADS * CHUNK;
        const int rows = min(ROWS, side().length - first_row_);
#pragma unroll 1
        for (int row = (int)threadIdx.x / ROW_THREADS; row < rows; row += THREADS / ROW_THREADS) {
            store(row_of(side().results[result], tensor_row(side(), first_row_ + row)),
                  head_ * Engine::WIDTH + column, results.take(row, column));
        }
    }

  private:
    int sequence_, head_, first_row_;
    Range visible_[LANE_ROWS];
    Token row_tokens_[LANE_ROWS];

    static __host__ __device__ unsigned blocks_per_head(const Side &side) {
        return (unsigned)(side.length + ROWS - 1) / ROWS;
    }

    static INLINE Tiles &tiles() {
        return dynamic_shared<Shared>()->tiles;
    }

    INLINE const Side &side() const {
        return problem.sides[ROLE];
    }

    INLINE int group() const {
        return problem.sides[QUERIES].heads / problem.sides[KEYS].heads;
    }

    // Tiles that reach past the end of a sequence repeat its last token. As a column that is
    // masked, and as a row it is not stored.
    INLINE int64_t tensor_row(const Side &of_side, int token) const {
        return (int64_t)sequence_ * of_side.length + min(token, of_side.length - 1);
    }

    INLINE int token_of(int row) const {
        return min(first_row_ + row, side().length - 1);
    }

    INLINE Range range_of(int row) const {
        return visible_range<ROLE>(problem, sequence_, token_of(row));
    }

    INLINE Range warp_range() const {
        const int first = __shfl_sync(ALL_LANES, visible_[0].first, 0);
        const int end = __shfl_sync(ALL_LANES, visible_[1].end, WARP_LANES - 1);
        return {first, first_row_ + warp_first_row() < side().length ? end : 0};
    }

    INLINE Step after(Step step, Range columns) const {
        if (step.column + COLUMNS < columns.end) {
            return {step.pass, step.head, step.column + COLUMNS};
        }
        if (ROLE == KEYS && step.head + 1 < group()) {
            return {step.pass, step.head + 1, columns.first};
        }
        return {step.pass + 1, 0, columns.first};
    }

    INLINE void mask(LaneTile<COLUMNS> &scores, int first_column) const {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
#pragma unroll
            for (int j = 0; j < COLUMNS / QUAD; j++) {
                const int column = first_column + lane_column(j, 0);
                const bool seen = column >= visible_[i].first && column < visible_[i].end;
                scores[i][j] = seen ? scores[i][j] : -INFINITY;
            }
        }
    }

    template <typename AnyTile>
    INLINE void fetch_tile(AnyTile &tile, const Side &from, Operand operand, int head,
                           int first_token) const {
        constexpr int ROW_THREADS = Engine::WIDTH / Engine::FETCH_WIDTH;
        constexpr int ROWS_AT_ONCE = THREADS / ROW_THREADS;
        const int part = (int)threadIdx.x % ROW_THREADS;
        for (int first = 0; first < AnyTile::ROWS; first += ROWS_AT_ONCE) {
            const int row = first + (int)threadIdx.x / ROW_THREADS;
            if (ROWS_AT_ONCE <= AnyTile::ROWS || row < AnyTile::ROWS) {
                Engine::fetch(tile, row, part, from.operands[operand],
                              tensor_row(from, first_token + row),
                              head * Engine::WIDTH + part * Engine::FETCH_WIDTH);
            }
        }
    }

    INLINE void fetch_stage(Stage &stage, Step step) const {
        const Side &other = problem.sides[OTHER];
        const int head = ROLE == QUERIES ? head_ / group() : head_ * group() + step.head;
        fetch_tile(stage.operands[SCORING], other, SCORING, head, step.column);
        fetch_tile(stage.operands[CARRIED], other, CARRIED, head, step.column);
        if (has_tokens(format, OTHER, BACKWARD) && threadIdx.x < COLUMNS) {
            const int64_t row = tensor_row(other, step.column + (int)threadIdx.x);
            Engine::fetch_token(&stage.tokens[threadIdx.x],
                                &other.tokens[row * other.heads + head]);
        }
    }
};

} // namespace attention
