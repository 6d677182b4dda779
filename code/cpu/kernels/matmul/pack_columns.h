// Operands whose lines are the columns of a tensor.
#pragma once

#include "cpu/kernels/matmul/direct.h"
#include "cpu/kernels/matmul/operand.h"

// Columns are packed a patch at a time: a cache line of words by up to PATCH_LINES lines.
enum { PATCH_WORDS = LINE_WORDS, PATCH_LINES = 512, PATCH_STRIDE = PATCH_LINES + 16 };

// A tensor whose columns are to be the lines of an operand.
typedef struct {
    Tensor tensor;
    Format format;
    const float *row_factors; // [rows]: applied before anything else; NULL for ones
    float *peaks;             // [cols]: each column's peak, for an 8-bit format; spoilt by packing
    const Dither *dither;     // NULL to round to nearest
} Columns;

typedef struct {
    float *codes; // [MAX_WORD_TERMS][PATCH_LINES]
    Word *words;  // [PATCH_WORDS][PATCH_STRIDE]
} Patch;

static Patch patch_take(Arena *arena) {
    Patch patch;
    patch.codes = ARENA_TAKE(arena, float, (int64_t)MAX_WORD_TERMS *PATCH_LINES);
    patch.words = ARENA_TAKE(arena, Word, (int64_t)PATCH_WORDS * PATCH_STRIDE);
    return patch;
}

static Rounding slab_rounding(const Columns *columns, int64_t first_col, int64_t row) {
    const Dither *dither = columns->dither;
    return (Rounding){
        .format = columns->format,
        .factor = columns->row_factors != NULL ? columns->row_factors[row] : 1,
        .col_factors = columns->peaks + first_col,
        .dithered = dither != NULL,
        .row_key = dither != NULL ? row_key(dither, DITHER_WEIGHT_GRADIENT, row) : 0,
        .first_col = (uint32_t)first_col,
    };
}

// Packs one word for each column of `slab`, a range of the columns. Rows past the end are zeros.
// Each PANEL_COLS words start `panel_step` after the last.
static void pack_slab_word(const Operand *operand, Word *words, int64_t panel_step, float *codes,
                           const Columns *columns, const Tensor *slab, int64_t first_col,
                           int64_t word) {
    const int64_t terms = word_terms(operand->packing);
    const Route route = {slab->format, columns->format, columns->dither != NULL};
    if (is_direct(route, slab) && route_packing(route) == operand->packing &&
        (word + 1) * terms <= slab->rows) {
        DirectRows source;
        source.col_factors = columns->peaks + first_col;
        source.first_col = (uint32_t)first_col;
        source.cols = slab->cols;
        source.panel_step = panel_step;
        for (int64_t term = 0, row = word * terms; term < terms; term++, row++) {
            source.rows[term] = direct_row(slab, row, slab_rounding(columns, first_col, row));
        }
        direct_across(route, words, &source, operand->left);
        return;
    }
    const int64_t padded = round_up(slab->cols, PANEL_COLS);
    for (int64_t term = 0, row = word * terms; term < terms; term++, row++) {
        float *own = codes + term * PATCH_LINES;
        const int64_t count = row < slab->rows ? slab->cols : 0;
        if (count > 0) {
            round_values(own, read_row(own, slab, row), slab_rounding(columns, first_col, row),
                         count);
        }
        fill(own + count, 0, padded - count);
    }
    for (int64_t col = 0; col < padded; col += PANEL_COLS, words += panel_step) {
        pack_across(operand->packing, words, codes + col, PATCH_LINES, PANEL_COLS, operand->left);
    }
}

// A left operand's words are gathered and transposed. Meanwhile its lines are fetched.
static void pack_left_patch(const Operand *operand, const Patch *patch, const Columns *columns,
                            const Tensor *slab, int64_t first_line, int64_t first_word,
                            int64_t words) {
    Word *target = operand->data + first_line * operand->stride + first_word;
    for (int64_t word = 0; word < words; word++) {
        for (int64_t line = word; line < slab->cols; line += PATCH_WORDS) {
            prefetch_line(target + line * operand->stride);
        }
        pack_slab_word(operand, patch->words + word * PATCH_STRIDE, PANEL_COLS, patch->codes,
                       columns, slab, first_line, first_word + word);
    }
    transpose(target, operand->stride, patch->words, PATCH_STRIDE, words, slab->cols);
}

typedef struct {
    const Operand *operand;
    const Columns *columns;
    int64_t lines; // of a patch
    int64_t down;  // patches
} Patches;

// A thread goes down the rows, so that what one patch fetches ahead serves the next.
static void pack_patch(const Worker *worker, const void *context, int64_t index) {
    const Patches *patches = context;
    const Operand *operand = patches->operand;
    const Columns *columns = patches->columns;
    const int64_t first_word = index % patches->down * PATCH_WORDS;
    const int64_t first_line = index / patches->down * patches->lines;
    Arena arena = worker_arena(worker);
    const Patch patch = patch_take(&arena);
    const int64_t words = min_i64(PATCH_WORDS, operand->words - first_word);
    const int64_t lines = min_i64(patches->lines, operand->lines - first_line);
    const Tensor slab = tensor_cols(columns->tensor, first_line, lines);
    if (operand->left) {
        pack_left_patch(operand, &patch, columns, &slab, first_line, first_word, words);
    } else {
        for (int64_t word = first_word; word < first_word + words; word++) {
            pack_slab_word(operand, panel_at(operand, first_line, word), operand->stride,
                           patch.codes, columns, &slab, first_line, word);
        }
    }
    arena_reset(&arena);
}

// Turns each peak into its scale's to_code.
ALWAYS_INLINE void fit_scales(Format format, float *restrict to_value, float *restrict peaks,
                              int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const Scale scale = scale_for_peak(format, peaks[i]);
        to_value[i] = scale.to_value;
        peaks[i] = scale.to_code;
    }
}

static void fit_column_scales(const Operand *operand, const Columns *columns) {
    WITH_FORMAT(fit_scales, columns->format, operand->scales, columns->peaks, operand->lines)
    if (!operand->left) {
        fill(operand->scales + operand->lines, 0, -operand->lines & (PANEL_COLS - 1));
    }
}

static void sum_offsets_task(const Worker *worker, const void *context, int64_t index) {
    (void)worker;
    sum_offsets(context, index * VECTOR_LANES);
}

static void sum_all_offsets(Cpu *cpu, const Operand *operand) {
    const int64_t lines = has_offsets(operand) ? round_up(operand->lines, PANEL_COLS) : 0;
    run_rows(cpu, sum_offsets_task, operand, lines / VECTOR_LANES, operand->words * VECTOR_LANES);
}

static void pack_columns(Cpu *cpu, const Operand *operand, const Columns *columns) {
    fit_column_scales(operand, columns);
    const int64_t down = ceil_div(operand->words, PATCH_WORDS);
    const int64_t lines = part_size(cpu, operand->lines, down, RUN, PATCH_LINES);
    run_tasks(cpu, pack_patch, &(Patches){operand, columns, lines, down},
              down * ceil_div(operand->lines, lines));
    sum_all_offsets(cpu, operand);
}
