// The operands of a matmul: rounded, transposed and packed in one pass over their source.
#pragma once

#include "cpu/kernels/convert.h"
#include "cpu/kernels/tile.h"

// A packed matrix as a set of lines, each a run of terms with one scale. A line of the left operand
// is a row of the product and is contiguous. A line of the right one is a column, in a panel.
typedef struct {
    Packing packing;
    bool left;
    bool halved; // a right operand of half words
    int64_t lines, words;
    int64_t
        stride; // from one line to the next on the left; from one panel to the next on the right
    Word *data;
    float *scales; // [lines]
} Operand;

// Columns are packed a patch at a time: a cache line of words by this many lines.
enum { PATCH_WORDS = 16, PATCH_LINES = 512 };

typedef enum { OPERAND_LEFT, OPERAND_RIGHT, OPERAND_RIGHT_COMPACT } OperandKind;

// The words that one word of each line of a panel takes.
static inline int64_t panel_pitch(const Operand *operand) {
    return operand->halved ? PANEL_COLS / 2 : PANEL_COLS;
}

static Operand operand_take(Arena *arena, Format matmul, OperandKind kind, int64_t lines,
                            int64_t terms) {
    Operand operand = {
        .packing = packing_for(matmul),
        .left = kind == OPERAND_LEFT,
        .halved = kind == OPERAND_RIGHT_COMPACT && exact_in_bf16(matmul) &&
                  is_widened(packing_for(matmul)),
        .lines = lines,
    };
    operand.words = ceil_div(terms, word_terms(operand.packing));
    // An odd number of cache lines spreads the rows of a tile over the cache's sets.
    operand.stride =
        operand.left ? round_up(operand.words, 16) | 16 : operand.words * panel_pitch(&operand);
    operand.data = arena_take(arena, operand.left ? lines : ceil_div(lines, PANEL_COLS),
                              (size_t)operand.stride * sizeof(Word));
    operand.scales = ARENA_TAKE(arena, float, lines);
    return operand;
}

// Packs one line's codes, which have room to be padded to a whole word.
static void pack_line(const Operand *operand, Word *words, float *codes, int64_t count) {
    const int64_t padded = operand->words * word_terms(operand->packing);
    fill(codes + count, 0, padded - count);
    pack_along(operand->packing, words, codes, padded, operand->left);
}

// Makes a row of values into a line of a left operand. `codes` is a row buffer.
static void pack_left_line(const Operand *operand, int64_t line, float *codes, const float *values,
                           Rounding rounding, int64_t count) {
    round_values(codes, values, rounding, count);
    pack_line(operand, operand->data + line * operand->stride, codes, count);
}

// Makes the rows of a matmul's input, which is already rounded and a whole number of words wide,
// into a left operand.
static void pack_stored_rows(const Cpu *cpu, const Operand *operand, const Tensor *tensor) {
    PARALLEL_FOR (cpu, row, tensor->rows, ROWS_PER_TASK) {
        Word *line = operand->data + row * operand->stride;
        prefetch_ahead(tensor, row);
        if (tensor->format == FORMAT_INT8 && operand->packing == INT8_PACKING) {
            pack_int8_along(line, tensor_row_data(tensor, row), tensor->cols);
        } else {
            float *codes = row_buffer(cpu, 0);
            decode(tensor->format, codes, tensor_row_data(tensor, row), 1, tensor->cols);
            pack_line(operand, line, codes, tensor->cols);
        }
        operand->scales[row] = tensor->row_scales != NULL ? tensor->row_scales[row] : 1;
    }
}

// Room for a panel's lines, and then for their transpose.
static Word *take_panel_lines(Arena *arena, const Operand *operand) {
    return ARENA_TAKE(arena, Word, operand->words * PANEL_COLS * 2);
}

// Makes the rows of a tensor, each with its own scale, into one panel of a right operand.
static void pack_panel(const Cpu *cpu, const Operand *operand, int64_t panel, const Tensor *tensor,
                       Format format) {
    Arena arena = worker_arena(cpu);
    Word *lines = take_panel_lines(&arena, operand);
    float *codes = row_buffer(cpu, 0);
    for (int64_t i = 0; i < PANEL_COLS; i++) {
        const int64_t row = panel * PANEL_COLS + i;
        if (row < tensor->rows) {
            const float *values = read_row(codes, tensor, row);
            const Scale scale = scale_of(format, values, tensor->cols);
            round_values(codes, values, (Rounding){.format = format, .factor = scale.to_code},
                         tensor->cols);
            operand->scales[row] = scale.to_value;
        }
        pack_line(operand, lines + i * operand->words, codes,
                  row < tensor->rows ? tensor->cols : 0);
    }
    Word *target = operand->data + panel * operand->stride;
    Word *words = operand->halved ? lines + PANEL_COLS * operand->words : target;
    transpose(words, PANEL_COLS, lines, operand->words, PANEL_COLS, operand->words);
    if (operand->halved) {
        halve_words(operand->packing, (HalfWord *)target, words, PANEL_COLS * operand->words);
    }
    arena_reset(&arena);
}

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
    Word *words;  // [PATCH_WORDS][PATCH_LINES]
} Patch;

static Patch patch_take(Arena *arena) {
    Patch patch;
    patch.codes = ARENA_TAKE(arena, float, (int64_t)MAX_WORD_TERMS *PATCH_LINES);
    patch.words = ARENA_TAKE(arena, Word, (int64_t)PATCH_WORDS * PATCH_LINES);
    return patch;
}

// Rounds the part of a row that lies in `slab`, a range of columns. Rows past the end are zeros.
static void round_slab_row(float *codes, const Columns *columns, const Tensor *slab,
                           int64_t first_col, int64_t row) {
    const int64_t count = row < slab->rows ? slab->cols : 0;
    if (count > 0) {
        const Rounding rounding = {
            .format = columns->format,
            .factor = columns->row_factors != NULL ? columns->row_factors[row] : 1,
            .col_factors = columns->peaks + first_col,
            .dithered = columns->dither != NULL,
            .row_key =
                columns->dither != NULL ? row_key(columns->dither, DITHER_WEIGHT_GRADIENT, row) : 0,
            .first_col = (uint32_t)first_col,
        };
        round_values(codes, read_row(codes, slab, row), rounding, count);
    }
    fill(codes + count, 0, round_up(slab->cols, PANEL_COLS) - count);
}

static void pack_patch(const Cpu *cpu, const Operand *operand, const Columns *columns,
                       int64_t first_word, int64_t first_line) {
    Arena arena = worker_arena(cpu);
    const Patch patch = patch_take(&arena);
    const int64_t terms = word_terms(operand->packing);
    const int64_t words = min_i64(PATCH_WORDS, operand->words - first_word);
    const int64_t lines = min_i64(PATCH_LINES, operand->lines - first_line);
    const Tensor slab = tensor_cols(columns->tensor, first_line, lines);
    for (int64_t word = 0; word < words; word++) {
        for (int64_t term = 0; term < terms; term++) {
            round_slab_row(patch.codes + term * PATCH_LINES, columns, &slab, first_line,
                           (first_word + word) * terms + term);
        }
        pack_across(operand->packing, patch.words + word * PATCH_LINES, patch.codes, PATCH_LINES,
                    round_up(lines, PANEL_COLS), operand->left);
    }
    if (operand->left) {
        transpose(operand->data + first_line * operand->stride + first_word, operand->stride,
                  patch.words, PATCH_LINES, words, lines);
    } else {
        for (int64_t line = 0; line < lines; line += PANEL_COLS) {
            Word *panel = operand->data + (first_line + line) / PANEL_COLS * operand->stride;
            for (int64_t word = 0; word < words; word++) {
                memcpy(panel + (first_word + word) * PANEL_COLS,
                       patch.words + word * PATCH_LINES + line, PANEL_COLS * sizeof(Word));
            }
        }
    }
    arena_reset(&arena);
}

static void pack_columns(const Cpu *cpu, const Operand *operand, const Columns *columns) {
    for (int64_t line = 0; line < operand->lines; line++) {
        const Scale scale = scale_for_peak(columns->format, columns->peaks[line]);
        operand->scales[line] = scale.to_value;
        columns->peaks[line] = scale.to_code;
    }
    const int64_t across = ceil_div(operand->lines, PATCH_LINES);
    PARALLEL_FOR (cpu, patch, ceil_div(operand->words, PATCH_WORDS) * across, 4) {
        pack_patch(cpu, operand, columns, patch / across * PATCH_WORDS,
                   patch % across * PATCH_LINES);
    }
}
