// The product of two packed operands, blocked for the caches.
//
// A task is one block of the result. Its sums stay in the L2 cache, and each panel of the right
// operand stays in L1 while the block's rows pass over it. Every sum runs through its terms in
// order, so the result does not depend on which thread takes which block.
#pragma once

#include "cpu/kernels/operand.h"

enum {
    BLOCK_ROWS = 16 * TILE_ROWS,
    BLOCK_COLS = 256,
    SUMS_STRIDE = BLOCK_COLS + 16,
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
    Word *sums;     // [BLOCK_ROWS][SUMS_STRIDE]
    Word *offsets;  // [BLOCK_COLS]: what PACKING_INT8's offset has added to each row of the sums
    float *carried; // [BLOCK_ROWS][BLOCK_COLS]: the total of the earlier spans
} Block;

static void block_take(Arena *arena, Block *block) {
    block->sums = ARENA_TAKE(arena, Word, (int64_t)BLOCK_ROWS * SUMS_STRIDE);
    block->offsets = ARENA_TAKE(arena, Word, BLOCK_COLS);
    block->carried = ARENA_TAKE(arena, float, (int64_t)BLOCK_ROWS *BLOCK_COLS);
}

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

// Sets the block's sums to those over words first..end-1.
static void sum_block(const Gemm *gemm, const Block *block, int64_t first, int64_t end) {
    const Operand *left = gemm->left;
    const Operand *right = gemm->right;
    const int64_t step = gemm->fp16_sums ? FP16_SUM_TERMS : BLOCK_WORDS;
    for (int64_t word = first; word < end; word += step) {
        for (int64_t col = 0; col < block->cols; col += PANEL_COLS) {
            const int64_t panel = (block->first_col + col) / PANEL_COLS;
            const PanelProduct product = {
                .left = left->data + block->first_row * left->stride + word,
                .left_stride = left->stride,
                .panel = right->data + panel * right->stride + word * panel_pitch(right),
                .panel_stride = panel_pitch(right),
                .halved = right->halved,
                .sums = block->sums + col,
                .sums_stride = SUMS_STRIDE,
                .rows = block->rows,
                .words = min_i64(step, end - word),
                .add = word > first,
            };
            multiply_panel(left->packing, product);
            if (left->packing == PACKING_INT8) {
                sum_offsets(block->offsets + col, product);
            }
        }
        for (int64_t row = 0; gemm->fp16_sums && row < block->rows; row++) {
            float *sums = (float *)block->sums + row * SUMS_STRIDE;
            round_values(sums, sums, (Rounding){.format = FORMAT_FP16, .factor = 1}, block->cols);
        }
    }
}

// A row of the block's sums as floats, with all scales applied.
static void scale_sums(float *restrict values, const Gemm *gemm, const Block *block, int64_t row) {
    const Word *restrict sums = block->sums + row * SUMS_STRIDE;
    const float *restrict col_scales = gemm->right->scales + block->first_col;
    const float row_scale = gemm->alpha * gemm->left->scales[block->first_row + row];
    const int64_t cols = block->cols;
    if (gemm->left->packing == INT8_PACKING) {
        for (int64_t col = 0; col < cols; col++) {
            const uint32_t offset = word_terms(INT8_PACKING) == 4 ? block->offsets[col] : 0;
            values[col] = (float)(int32_t)(sums[col] - offset) * row_scale * col_scales[col];
        }
    } else {
        for (int64_t col = 0; col < cols; col++) {
            values[col] = float_from_bits(sums[col]) * row_scale * col_scales[col];
        }
    }
}

// fp16 sums stay in one span, as a tensor core's do.
static int64_t span_words(const Gemm *gemm) {
    const Packing packing = gemm->left->packing;
    const int64_t terms = packing == INT8_PACKING ? INT32_SPAN_TERMS : FLOAT_SPAN_TERMS;
    return gemm->fp16_sums ? gemm->left->words : terms / word_terms(packing);
}

static void multiply_block(const Cpu *cpu, const Gemm *gemm, const Block *block) {
    const int64_t words = gemm->left->words;
    const int64_t span = span_words(gemm);
    const Tensor out = tensor_cols(gemm->out, block->first_col, block->cols);
    float *values = row_buffer(cpu, 0);
    for (int64_t first = 0; first < words; first += span) {
        sum_block(gemm, block, first, min_i64(first + span, words));
        for (int64_t row = 0; row < block->rows; row++) {
            float *carried = block->carried + row * BLOCK_COLS;
            scale_sums(values, gemm, block, row);
            if (first > 0) {
                add_scaled(values, carried, 1, block->cols);
            }
            if (first + span < words) {
                memcpy(carried, values, (size_t)block->cols * sizeof *values);
            } else if (gemm->accumulate) {
                add_scaled(tensor_row_data(&out, block->first_row + row), values, 1, block->cols);
            } else {
                store_row(&out, block->first_row + row, values);
            }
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
    const int64_t wanted_down = ceil_div((int64_t)4 * cpu->threads, across);
    const int64_t fitted = round_up(ceil_div(rows, wanted_down), TILE_ROWS);
    const int64_t height = min_i64(BLOCK_ROWS, max_i64(fitted, (int64_t)4 * TILE_ROWS));
    const int64_t down = ceil_div(rows, height);
    const int64_t tasks_at_once = streaming ? ceil_div(across, cpu->threads) : 1;
    PARALLEL_FOR (cpu, task, down * across, tasks_at_once) {
        // The larger operand is walked once, and the smaller one stays in the last-level cache.
        Block block = {
            .first_row = (rows > cols ? task / across : task % down) * height,
            .first_col = (rows > cols ? task % across : task / down) * width,
        };
        block.rows = min_i64(height, rows - block.first_row);
        block.cols = min_i64(width, cols - block.first_col);
        Arena arena = worker_arena(cpu);
        block_take(&arena, &block);
        multiply_block(cpu, gemm, &block);
        arena_reset(&arena);
    }
}
