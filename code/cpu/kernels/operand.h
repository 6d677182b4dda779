// The operands of a matmul: rounded, transposed and packed in one pass over their source.
#pragma once

#include "cpu/kernels/direct.h"
#include "cpu/kernels/peaks.h"
#include "cpu/kernels/rotation.h"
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
    float *scales; // [lines], and on the right as many more as fill the last panel
    // Only on the right, in PACKING_INT8. [panels][spans][PANEL_COLS]: what the left operand's
    // offset adds to each sum.
    Word *offsets;
    OutlierTerms outliers; // its own side's, if its quantizer keeps any
} Operand;

// A long sum is taken in spans: an int32 one would overflow, and a float one lose small terms.
enum { INT32_SPAN_TERMS = 65536, FLOAT_SPAN_TERMS = 2048 };

static inline int64_t span_words(Packing packing) {
    return (packing == INT8_PACKING ? INT32_SPAN_TERMS : FLOAT_SPAN_TERMS) / word_terms(packing);
}

// Columns are packed a patch at a time: a cache line of words by this many lines.
enum { PATCH_WORDS = 16, PATCH_LINES = 512, PATCH_STRIDE = PATCH_LINES + 16 };

typedef enum { OPERAND_LEFT, OPERAND_RIGHT, OPERAND_RIGHT_COMPACT } OperandKind;

// The words that one word of each line of a panel takes.
static inline int64_t panel_pitch(const Operand *operand) {
    return operand->halved ? PANEL_COLS / 2 : PANEL_COLS;
}

static Operand operand_take(Arena *arena, Format matmul, Quantizer quantizer, OperandKind kind,
                            int64_t lines, int64_t terms) {
    Operand operand = {
        .packing = packing_for(matmul),
        .left = kind == OPERAND_LEFT,
        .halved = kind == OPERAND_RIGHT_COMPACT && exact_in_bf16(matmul) &&
                  is_widened(packing_for(matmul)),
        .lines = lines,
    };
    operand.words = ceil_div(quantized_terms(quantizer, terms), word_terms(operand.packing));
    // An odd number of cache lines spreads the rows of a tile, or the panels, over the cache's
    // sets.
    operand.stride = round_up(operand.words * (operand.left ? 1 : panel_pitch(&operand)), 16) | 16;
    operand.data = arena_take(arena, operand.left ? lines : ceil_div(lines, PANEL_COLS),
                              (size_t)operand.stride * sizeof(Word));
    operand.scales = ARENA_TAKE(arena, float, operand.left ? lines : round_up(lines, PANEL_COLS));
    if (!operand.left && operand.packing == PACKING_INT8) {
        const int64_t spans = ceil_div(operand.words, span_words(PACKING_INT8));
        operand.offsets = ARENA_TAKE(arena, Word, round_up(lines, PANEL_COLS) * spans);
    }
    if (quantizer.keeps_outliers && operand.left) {
        operand.outliers.left = ARENA_TAKE(arena, float, lines *OUTLIER_CHANNELS);
    } else if (quantizer.keeps_outliers) {
        operand.outliers.right =
            ARENA_TAKE(arena, HalfWord, round_up(lines, PANEL_COLS) * OUTLIER_CHANNELS);
    }
    return operand;
}

// Where a right operand keeps a word of the panel that starts with `line`.
static inline Word *panel_at(const Operand *operand, int64_t line, int64_t word) {
    return operand->data + line / PANEL_COLS * operand->stride + word * panel_pitch(operand);
}

// Likewise the offsets of the span that holds the word.
static inline Word *offsets_at(const Operand *operand, int64_t line, int64_t word) {
    const int64_t span = span_words(PACKING_INT8);
    return operand->offsets + line * ceil_div(operand->words, span) + word / span * PANEL_COLS;
}

// Finishes a panel. Multiplying it by a row of offset zeros gives what the offset adds to any row.
static void sum_offsets(const Operand *operand, int64_t line) {
    const Word zeros = INT8_OFFSET_WORD;
    const int64_t span = span_words(PACKING_INT8);
    for (int64_t word = 0; word < operand->words; word += span) {
        const PanelProduct product = {
            .left = &zeros,
            .panel = panel_at(operand, line, word),
            .panel_stride = PANEL_COLS,
            .sums = offsets_at(operand, line, word),
            .rows = 1,
            .words = min_i64(span, operand->words - word),
        };
        multiply_panel(PACKING_INT8, &product);
    }
}

static void sum_all_offsets(const Cpu *cpu, const Operand *operand) {
    const int64_t panels = operand->offsets != NULL ? ceil_div(operand->lines, PANEL_COLS) : 0;
    PARALLEL_FOR (cpu, panel, panels, 1) {
        sum_offsets(operand, panel * PANEL_COLS);
    }
}

// Packs one line's codes, which have room to be padded to a whole word.
static void pack_line(const Operand *operand, Word *words, float *codes, int64_t count) {
    const int64_t padded = operand->words * word_terms(operand->packing);
    fill(codes + count, 0, padded - count);
    pack_along(operand->packing, words, codes, padded, operand->left);
}

// Rounds a tensor's row and packs it as one line's words. `buffer` is a row buffer.
static void pack_row(const Operand *operand, Word *words, float *buffer, const Tensor *tensor,
                     int64_t row, Rounding rounding) {
    const Route route = {tensor->format, rounding.format, rounding.dithered};
    if (is_direct(route, tensor) && route_packing(route) == operand->packing) {
        direct_along(route, words, direct_row(tensor, row, rounding), tensor->cols, operand->left);
    } else {
        round_values(buffer, read_row(buffer, tensor, row), rounding, tensor->cols);
        pack_line(operand, words, buffer, tensor->cols);
    }
}

// A tensor whose rows are to be the lines of an operand.
typedef struct {
    Tensor tensor;
    Quantizer quantizer;
    const Outliers *outliers; // if it keeps any
} Rows;

// One of them, ready to be scaled and rounded.
typedef struct {
    Tensor tensor; // the source, or else a row buffer that holds the row rotated
    int64_t row;
    float peak; // if it is to have a scale of its own
} Line;

// `buffer` is a row buffer. Any outliers go to `apart`.
static Line line_of(float *buffer, const Rows *rows, int64_t row, float apart[OUTLIER_CHANNELS]) {
    const Quantizer quantizer = rows->quantizer;
    const Tensor *tensor = &rows->tensor;
    if (quantizer.rotates) {
        const Outliers *outliers = quantizer.keeps_outliers ? rows->outliers : NULL;
        return (Line){tensor_of_floats(buffer, 1, quantized_terms(quantizer, tensor->cols)), 0,
                      rotate_row(buffer, tensor, row, outliers, apart)};
    }
    const bool own_scale = format_is_scaled(quantizer.format) && quantizer.group != PER_TENSOR;
    return (Line){*tensor, row, own_scale ? row_peak(buffer, tensor, row) : 0};
}

// Makes it line `index` of a left operand, and counts its rounding unless `tally` is NULL.
static void pack_left_line(const Operand *operand, int64_t index, float *buffer, const Line *line,
                           Rounding rounding, Tally *tally) {
    if (tally != NULL) {
        tally_row(tally, read_row(buffer, &line->tensor, line->row), rounding, line->tensor.cols);
    }
    pack_row(operand, operand->data + index * operand->stride, buffer, &line->tensor, line->row,
             rounding);
}

// Makes the rows of a matmul's input, which is already rounded and a whole number of words wide,
// into a left operand.
static void pack_stored_rows(const Cpu *cpu, const Operand *operand, const Tensor *tensor) {
    PARALLEL_FOR (cpu, row, tensor->rows, ROWS_PER_TASK) {
        Word *line = operand->data + row * operand->stride;
        prefetch_ahead(tensor, row);
        if (tensor->format == FORMAT_INT8 && operand->packing == INT8_PACKING) {
            pack_int8_along(line, tensor_row_data(tensor, row), tensor->cols);
        } else if (tensor->format == FORMAT_BF16 && operand->packing == PACKING_BF16) {
            memcpy(line, tensor_row_data(tensor, row), (size_t)operand->words * sizeof *line);
        } else {
            float *codes = row_buffer(cpu, 0);
            decode(tensor->format, codes, tensor_row_data(tensor, row), 1, tensor->cols);
            pack_line(operand, line, codes, tensor->cols);
        }
        operand->scales[row] = row_scale(tensor, row);
    }
}

// Room for a panel's lines, and then for their transpose.
static Word *take_panel_lines(Arena *arena, const Operand *operand) {
    return ARENA_TAKE(arena, Word, operand->words * PANEL_COLS * 2);
}

static void keep_right_outliers(const Operand *operand, int64_t line, const float *apart) {
    HalfWord *panel = operand->outliers.right + line / PANEL_COLS * PANEL_COLS * OUTLIER_CHANNELS;
    for (int64_t i = 0; i < OUTLIER_CHANNELS; i++) {
        panel[i * PANEL_COLS + line % PANEL_COLS] =
            (HalfWord)format_from_float(FORMAT_BF16, apart[i]);
    }
}

// Makes the rows of a tensor, each with its own scale, into one panel of a right operand. Raises
// `col_peaks` to their values, unless it is NULL.
static void pack_panel(const Cpu *cpu, const Operand *operand, int64_t panel, const Rows *rows,
                       float *col_peaks) {
    const Tensor *tensor = &rows->tensor;
    const Format format = rows->quantizer.format;
    Arena arena = worker_arena(cpu);
    Word *target = operand->data + panel * operand->stride;
    Word *lines = take_panel_lines(&arena, operand);
    float *codes = row_buffer(cpu, 0);
    for (int64_t i = 0; i < PANEL_COLS; i++) {
        const int64_t row = panel * PANEL_COLS + i;
        Word *words = lines + i * operand->words;
        const int64_t share = operand->words * panel_pitch(operand) / PANEL_COLS;
        Scale scale = {0};
        float apart[OUTLIER_CHANNELS] = {0};
        prefetch_bytes(target + i * share, share * (int64_t)sizeof(Word));
        if (col_peaks != NULL && row % PEAK_ROWS == 0 && row < tensor->rows) {
            raise_column_peaks(col_peaks, codes, tensor, row,
                               min_i64(PEAK_ROWS, tensor->rows - row), UNIT_FACTORS);
        }
        if (row < tensor->rows) {
            const Line line = line_of(codes, rows, row, apart);
            scale = scale_for_peak(format, line.peak);
            pack_row(operand, words, codes, &line.tensor, line.row,
                     (Rounding){.format = format, .factor = scale.to_code});
        } else {
            pack_line(operand, words, codes, 0);
        }
        operand->scales[row] = scale.to_value;
        if (rows->quantizer.keeps_outliers) {
            keep_right_outliers(operand, row, apart);
        }
    }
    Word *words = operand->halved ? lines + PANEL_COLS * operand->words : target;
    transpose(words, PANEL_COLS, lines, operand->words, PANEL_COLS, operand->words);
    if (operand->halved) {
        halve_words(operand->packing, (HalfWord *)target, words, PANEL_COLS * operand->words);
    }
    if (operand->offsets != NULL) {
        sum_offsets(operand, panel * PANEL_COLS);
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

static void pack_patch(const Cpu *cpu, const Operand *operand, const Columns *columns,
                       int64_t first_word, int64_t first_line) {
    Arena arena = worker_arena(cpu);
    const Patch patch = patch_take(&arena);
    const int64_t words = min_i64(PATCH_WORDS, operand->words - first_word);
    const int64_t lines = min_i64(PATCH_LINES, operand->lines - first_line);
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

static void pack_columns(const Cpu *cpu, const Operand *operand, const Columns *columns) {
    fit_column_scales(operand, columns);
    // A thread goes down the rows, so that what one patch fetches ahead serves the next.
    const int64_t down = ceil_div(operand->words, PATCH_WORDS);
    PARALLEL_FOR (cpu, patch, down * ceil_div(operand->lines, PATCH_LINES), 4) {
        pack_patch(cpu, operand, columns, patch % down * PATCH_WORDS, patch / down * PATCH_LINES);
    }
    sum_all_offsets(cpu, operand);
}
