// The product of two packed operands, blocked for the caches.
//
// A task is one block of the result. Its sums stay in the L2 cache, and each panel of the right
// operand stays in L1 while the block's rows pass over it. Every sum runs through its terms in
// order, so the result does not depend on which thread takes which block.
#pragma once

#include "cpu/kernels/operand.h"

enum {
    BLOCK_ROWS = 32 * TILE_ROWS,
    BLOCK_COLS = 256,
    // A long sum is taken in spans: an int32 one would overflow, and a float one lose small terms.
    INT32_SPAN_TERMS = 65536,
    FLOAT_SPAN_TERMS = 2048,
    FP16_SUM_TERMS = 16, // what a tensor core adds up before it rounds an fp16 accumulator
};

// out (+)= alpha * left * right, with both operands' scales.
typedef struct {
    const Operand *left, *right;
    float alpha;
    bool fp16_sums;
    bool accumulate; // needs an fp32 `out`
    Tensor out;
} Gemm;

typedef struct {
    int64_t first_row, rows, first_col, cols;
    Word *sums;     // [panels][BLOCK_ROWS][PANEL_COLS]
    Word *offsets;  // [BLOCK_COLS]: what PACKING_INT8's offset has added to each row of the sums
    float *carried; // laid out as the sums: the total of the earlier spans
} Block;

static void block_take(Arena *arena, Block *block) {
    block->sums = ARENA_TAKE(arena, Word, (int64_t)BLOCK_ROWS * BLOCK_COLS);
    block->offsets = ARENA_TAKE(arena, Word, BLOCK_COLS);
    block->carried = ARENA_TAKE(arena, float, (int64_t)BLOCK_ROWS *BLOCK_COLS);
}

// One panel of a block, over the words that fit in L1.
typedef struct {
    int64_t col, word, words;
    bool opens_span, closes_span;
    bool first_span, last_span;
} Strip;

// Multiplying a row of offset zeros gives exactly what the offset adds to any row.
static void sum_offsets(Word *offsets, PanelProduct product) {
    Word zeros[BLOCK_WORDS];
    for (int word = 0; word < BLOCK_WORDS; word++) {
        zeros[word] = INT8_OFFSET_WORD;
    }
    product.left = zeros;
    product.rows = 1;
    product.sums = offsets;
    multiply_panel(PACKING_INT8, product);
}

// A tile's sums as floats, with all scales applied.
ALWAYS_INLINE void scale_sums(bool integer, float values[restrict][PANEL_COLS], const Gemm *gemm,
                              const Block *block, const Strip *strip, const PanelProduct *tile,
                              int64_t first_row) {
    const float *restrict col_scales = gemm->right->scales + block->first_col + strip->col;
    const Word *restrict offsets = block->offsets + strip->col;
    const bool has_offset = integer && is_int8_packed_as(PACKING_INT8);
    for (int64_t row = 0; row < tile->rows; row++) {
        const Word *restrict sums = tile->sums + row * PANEL_COLS;
        const float scale = gemm->alpha * gemm->left->scales[first_row + row];
#pragma omp simd
        for (int col = 0; col < PANEL_COLS; col++) {
            const uint32_t offset = has_offset ? offsets[col] : 0;
            const float sum =
                integer ? (float)(int32_t)(sums[col] - offset) : float_from_bits(sums[col]);
            values[row][col] = sum * scale * col_scales[col];
        }
    }
}

// `out` is at most a panel wide.
ALWAYS_INLINE void store_values(const Gemm *gemm, const Tensor *out, int64_t row,
                                const float *values) {
    void *data = tensor_row_data(out, row);
    const bool whole = out->cols == PANEL_COLS && out->tally == NULL;
    if (gemm->accumulate) {
        add_scaled(data, values, 1, whole ? PANEL_COLS : out->cols);
    } else if (whole && out->format == FORMAT_FP32) {
        memcpy(data, values, PANEL_COLS * sizeof *values);
    } else if (whole && out->format == FORMAT_BF16) {
        narrow_products(data, values, PANEL_COLS);
    } else {
        store_row(out, row, values);
    }
}

// Takes a tile's sums at the end of a span, while they are in L1.
static void close_tile(const Gemm *gemm, const Block *block, const Strip *strip,
                       const PanelProduct *tile, const Tensor *out, int64_t first) {
    float values[TILE_ROWS][PANEL_COLS];
    SPECIALISED(scale_sums, gemm->left->packing == INT8_PACKING, values, gemm, block, strip, tile,
                block->first_row + first);
    for (int64_t row = 0; row < tile->rows; row++) {
        float *carried = block->carried + strip->col * BLOCK_ROWS + (first + row) * PANEL_COLS;
        if (!strip->first_span) {
            add_scaled(values[row], carried, 1, PANEL_COLS);
        }
        if (strip->last_span) {
            store_values(gemm, out, block->first_row + first + row, values[row]);
        } else {
            memcpy(carried, values[row], sizeof values[row]);
        }
    }
}

// Each tile fetches its share of the strip to come: of its panel, and of its left operand's words.
static void prefetch_next_strip(const Gemm *gemm, const Block *block, const Strip *strip,
                                int64_t first_row, int64_t rows) {
    const Operand *left = gemm->left;
    const bool last_panel = strip->col + PANEL_COLS >= block->cols;
    const int64_t word = last_panel ? strip->word + strip->words : strip->word;
    const int64_t col = block->first_col + (last_panel ? 0 : strip->col + PANEL_COLS);
    const int64_t words = min_i64(BLOCK_WORDS, left->words - word);
    const int64_t share = (BLOCK_WORDS * TILE_ROWS + (int)block->rows - 1) / (int)block->rows;
    const int64_t done = first_row / TILE_ROWS * share;
    if (done < words) {
        prefetch_bytes(panel_at(gemm->right, col, word + done),
                       min_i64(share, words - done) * panel_pitch(gemm->right) * 4);
    }
    for (int64_t row = first_row; last_panel && row < first_row + rows; row++) {
        prefetch_bytes(left->data + (block->first_row + row) * left->stride + word, words * 4);
    }
}

static void multiply_strip(const Gemm *gemm, const Block *block, const Strip *strip) {
    const Operand *left = gemm->left;
    const Tensor out = tensor_cols(gemm->out, block->first_col + strip->col,
                                   min_i64(PANEL_COLS, block->cols - strip->col));
    PanelProduct tile = {
        .left_stride = left->stride,
        .panel = panel_at(gemm->right, block->first_col + strip->col, strip->word),
        .panel_stride = panel_pitch(gemm->right),
        .halved = gemm->right->halved,
        .sums_stride = PANEL_COLS,
        .words = strip->words,
        .add = !strip->opens_span,
    };
    for (int64_t first = 0; first < block->rows; first += TILE_ROWS) {
        const int64_t row = block->first_row + first;
        const bool kept = !(strip->opens_span && strip->closes_span);
        tile.left = left->data + row * left->stride + strip->word;
        tile.sums = block->sums + (kept ? strip->col * BLOCK_ROWS + first * PANEL_COLS : 0);
        tile.rows = min_i64(TILE_ROWS, block->rows - first);
        if (block->rows > TILE_ROWS) {
            prefetch_next_strip(gemm, block, strip, first, tile.rows);
        }
        for (int64_t i = 0; strip->closes_span && strip->last_span && i < tile.rows; i++) {
            prefetch_bytes(tensor_row_data(&out, row + i), out.cols * format_bytes(out.format));
        }
        multiply_panel(left->packing, tile);
        if (first == 0 && left->packing == PACKING_INT8) {
            sum_offsets(block->offsets + strip->col, tile);
        }
        if (gemm->fp16_sums) {
            round_values((float *)tile.sums, (float *)tile.sums,
                         (Rounding){.format = FORMAT_FP16, .factor = 1}, tile.rows * PANEL_COLS);
        }
        if (strip->closes_span) {
            close_tile(gemm, block, strip, &tile, &out, first);
        }
    }
}

// fp16 sums stay in one span, as a tensor core's do.
static int64_t span_words(const Gemm *gemm) {
    const Packing packing = gemm->left->packing;
    const int64_t terms = packing == INT8_PACKING ? INT32_SPAN_TERMS : FLOAT_SPAN_TERMS;
    return gemm->fp16_sums ? gemm->left->words : terms / word_terms(packing);
}

static void multiply_block(const Gemm *gemm, const Block *block) {
    const int64_t words = gemm->left->words;
    const int64_t span = span_words(gemm);
    const int64_t step = gemm->fp16_sums ? FP16_SUM_TERMS : BLOCK_WORDS;
    for (int64_t word = 0; word < words; word += step) {
        Strip strip = {
            .word = word,
            .words = min_i64(step, words - word),
            .opens_span = word % span == 0,
            .closes_span = word + step >= words || (word + step) % span == 0,
            .first_span = word < span,
            .last_span = word / span == (words - 1) / span,
        };
        for (; strip.col < block->cols; strip.col += PANEL_COLS) {
            multiply_strip(gemm, block, &strip);
        }
    }
}

static void multiply(const Cpu *cpu, const Gemm *gemm) {
    const int64_t rows = gemm->left->lines;
    const int64_t cols = gemm->right->lines;
    // A few rows use the right operand once: each thread streams its share, a panel at a time.
    const bool streaming = rows <= TILE_ROWS;
    const int64_t width = streaming ? PANEL_COLS : BLOCK_COLS;
    const int64_t across = ceil_div(cols, width);
    // Blocks are shorter when there would be too few to keep every thread busy to the end.
    const int64_t wanted_down =
        max_i64(ceil_div((int64_t)4 * cpu->threads, across), ceil_div(rows, BLOCK_ROWS));
    const int64_t height =
        max_i64(round_up(ceil_div(rows, wanted_down), TILE_ROWS), (int64_t)4 * TILE_ROWS);
    const int64_t down = ceil_div(rows, height);
    const int64_t tasks_at_once = streaming ? ceil_div(across, cpu->threads) : 1;
    PARALLEL_FOR (cpu, task, down * across, tasks_at_once) {
        // The larger operand is walked once, and the smaller one stays in the last-level cache.
        Block block = {
            .first_row = (rows >= cols ? task / across : task % down) * height,
            .first_col = (rows >= cols ? task % across : task / down) * width,
        };
        block.rows = min_i64(height, rows - block.first_row);
        block.cols = min_i64(width, cols - block.first_col);
        Arena arena = worker_arena(cpu);
        block_take(&arena, &block);
        multiply_block(gemm, &block);
        arena_reset(&arena);
    }
}
