// The micro-kernel.
//
// The left operand is rows of words. The right operand is a panel, [words][PANEL_COLS], whose
// columns are one word each. Sums are rows of PANEL_COLS words: floats, or integers for int8. The
// kernel takes any number of rows and words but always whole panels, which packing pads with zeros.
#pragma once

#include "base/sanitizer.h"
#include "cpu/kernels/lanes.h"
#include "cpu/kernels/words.h"
#include "ops/quantizer.h"

enum {
    TILE_ROWS = 6,
    PANEL_COLS = TILE_VECTORS * VECTOR_LANES,
    STREAM_AHEAD_WORDS = 512, // a single row uses each word of a panel once, straight from memory
    LINE_WORDS = LINE_BYTES / sizeof(Word),
    MOST_FETCHES = 3,
};

// Memory that later work will need. A tile fetches a few lines of it at each beat,
// since a burst would fill the queue of misses that its own loads pass through.
typedef struct {
    const char *data;
    int64_t tile_step, beat_step, line_step; // in bytes
    int64_t beats, lines;                    // in a tile, and in a beat
} Fetch;

// The channels that two int8 operands keep apart; NULL for none.
typedef struct {
    float *left;     // [rows][OUTLIER_CHANNELS]
    HalfWord *right; // in bf16, [OUTLIER_CHANNELS][PANEL_COLS] for each panel
} OutlierTerms;

// out[row][col] (+)= (sum - offsets[col]) * alpha * row_scales[row] * col_scales[col]
//                    + the product of the outliers
typedef struct {
    void *out;
    int64_t out_stride; // in bytes
    bool to_bf16, add;  // only floats can be added to
    float alpha;
    const float *row_scales, *col_scales;
    const Word *offsets; // in PACKING_INT8
    OutlierTerms outliers;
} Closing;

// sums[rows][PANEL_COLS] (+)= left[rows][words] * panel[words][PANEL_COLS]
typedef struct {
    const Word *left;
    int64_t left_stride, left_step; // from one row to the next, and from one word to the next
    const Word *panel;
    int64_t panel_stride; // from one word's columns to the next's
    bool halved;          // the panel is of half words
    Word *sums;
    int64_t sums_stride;
    int64_t rows, words;
    bool add;
    const Closing *closing; // if not NULL, takes the result, and `sums` is not written
    const Fetch *fetches;
    int64_t fetch_count, beat_words;
} PanelProduct;

typedef Words Tile[TILE_ROWS][TILE_VECTORS];

// What each copy of the kernel is compiled for.
typedef struct {
    Packing packing;
    bool halved;
    int vectors, rows;
} TileKind;

CHECKED_BY_SPANS ALWAYS_INLINE void fetch_beat(const PanelProduct *product, int64_t tile,
                                               int64_t beat) {
    for (int64_t i = 0; i < product->fetch_count; i++) {
        const Fetch *fetch = &product->fetches[i];
        const char *data = fetch->data + tile * fetch->tile_step + beat * fetch->beat_step;
        for (int64_t line = beat < fetch->beats ? fetch->lines : 0; line > 0; line--) {
            prefetch_line(data);
            data += fetch->line_step;
        }
    }
}

CHECKED_BY_SPANS ALWAYS_INLINE void multiply_word(TileKind kind, Tile tile, const Word *left,
                                                  int64_t left_stride, const Word *panel) {
    Words b[TILE_VECTORS];
    UNROLLED
    for (int64_t v = 0; v < kind.vectors; v++) {
        b[v] = kind.halved ? widen(kind.packing, (const HalfWord *)panel + v * VECTOR_LANES)
                           : ((const Words *)panel)[v];
    }
    if (kind.rows == 1) {
        __builtin_prefetch(panel + STREAM_AHEAD_WORDS);
    }
    UNROLLED
    for (int row = 0; row < kind.rows; row++) {
        const Words a = (Words){0} + left[row * left_stride];
        UNROLLED
        for (int v = 0; v < kind.vectors; v++) {
            tile[row][v] = multiply_add(kind.packing, tile[row][v], a, b[v]);
        }
    }
}

// Turns a tile's sums into the floats that they stand for.
CHECKED_BY_SPANS ALWAYS_INLINE void scale_tile(Packing packing, int rows, Tile tile,
                                               Closing closing, int64_t first_row) {
    UNROLLED
    for (int row = 0; row < rows; row++) {
        const float scale = closing.alpha * closing.row_scales[first_row + row];
        UNROLLED
        for (int v = 0; v < TILE_VECTORS; v++) {
            if (packing == PACKING_INT8) {
                tile[row][v] -= ((const Words *)closing.offsets)[v];
            }
            Floats values = (Floats)tile[row][v];
            if (packing == INT8_PACKING) {
                values = __builtin_convertvector((Integers)tile[row][v], Floats);
            }
            tile[row][v] = (Words)(values * scale * ((const Floats *)closing.col_scales)[v]);
        }
    }
}

CHECKED_BY_SPANS ALWAYS_INLINE void add_outliers(int rows, Tile tile, OutlierTerms outliers,
                                                 int64_t first_row) {
    const TileKind kind = {PACKING_FP32, .halved = true, .vectors = TILE_VECTORS, .rows = rows};
    const Word *left = (const Word *)outliers.left + first_row * OUTLIER_CHANNELS;
#pragma GCC unroll 2
    for (int64_t i = 0; i < OUTLIER_CHANNELS; i++) {
        multiply_word(kind, tile, left + i, OUTLIER_CHANNELS,
                      (const Word *)(outliers.right + i * PANEL_COLS));
    }
}

CHECKED_BY_SPANS ALWAYS_INLINE void close_tile(Packing packing, int rows, Tile tile,
                                               Closing closing, int64_t first_row) {
    scale_tile(packing, rows, tile, closing, first_row);
    if (packing == INT8_PACKING && closing.outliers.left != NULL) {
        add_outliers(rows, tile, closing.outliers, first_row);
    }
    UNROLLED
    for (int row = 0; row < rows; row++) {
        char *out = (char *)closing.out + (first_row + row) * closing.out_stride;
        UNROLLED
        for (int v = 0; v < TILE_VECTORS; v += 2) {
            const Floats first = (Floats)tile[row][v];
            const Floats second = (Floats)tile[row][v + 1];
            if (closing.to_bf16) {
                ((Words *)out)[v / 2] = narrow_along(first, second);
            } else if (closing.add) {
                ((Floats *)out)[v] += first;
                ((Floats *)out)[v + 1] += second;
            } else {
                ((Floats *)out)[v] = first;
                ((Floats *)out)[v + 1] = second;
            }
        }
    }
}

CHECKED_BY_SPANS ALWAYS_INLINE void multiply_tile(TileKind kind, int rows,
                                                  const PanelProduct *product, int64_t first_row) {
    const Word *left = product->left + first_row * product->left_stride;
    const Word *panel = product->panel;
    Word *sums = product->sums + first_row * product->sums_stride;
    const int64_t sums_stride = product->sums_stride;
    const bool via_floats = kind.packing == PACKING_INT8_AS_FP32;
    kind.rows = rows;
// NOLINTBEGIN(bugprone-macro-parentheses): `i` is being declared
#define EACH_SUM(i)                                                                                \
    UNROLLED                                                                                       \
    for (int i = 0; i < rows * kind.vectors; i++)
// NOLINTEND(bugprone-macro-parentheses)
#define OLD_SUM(i) ((Words *)(sums + (i) / kind.vectors * sums_stride))[(i) % kind.vectors]
#define NEW_SUM(i) tile[(i) / kind.vectors][(i) % kind.vectors]

    Tile tile = {{{0}}};
    if (product->add && !via_floats) {
        EACH_SUM (i) {
            NEW_SUM(i) = OLD_SUM(i);
        }
    }
    const int64_t beat_words = product->fetch_count > 0 ? product->beat_words : product->words;
    for (int64_t word = 0, beat = 0; word < product->words; beat++) {
        fetch_beat(product, first_row / TILE_ROWS, beat);
        const int64_t end = min_i64(word + beat_words, product->words);
#pragma GCC unroll 2
        for (; word < end; word++) {
            multiply_word(kind, tile, left, product->left_stride, panel);
            left += product->left_step;
            panel += product->panel_stride;
        }
    }
    if (via_floats) {
        EACH_SUM (i) {
            NEW_SUM(i) = (Words) __builtin_convertvector((Floats)NEW_SUM(i), Integers);
            if (product->add) {
                NEW_SUM(i) += OLD_SUM(i);
            }
        }
    }
    if (kind.vectors == TILE_VECTORS && product->closing != NULL) {
        close_tile(kind.packing, rows, tile, *product->closing, first_row);
        return;
    }
    EACH_SUM (i) {
        OLD_SUM(i) = NEW_SUM(i);
    }
#undef EACH_SUM
#undef OLD_SUM
#undef NEW_SUM
}

CHECKED_BY_SPANS ALWAYS_INLINE void multiply_tiles(TileKind kind, const PanelProduct *product) {
    int64_t row = 0;
    for (; product->rows - row >= TILE_ROWS; row += TILE_ROWS) {
        multiply_tile(kind, TILE_ROWS, product, row);
    }
    if (product->rows - row >= 4) {
        multiply_tile(kind, 4, product, row);
        row += 4;
    }
    if (product->rows - row >= 2) {
        multiply_tile(kind, 2, product, row);
        row += 2;
    }
    if (product->rows > row) {
        multiply_tile(kind, 1, product, row);
    }
}

static inline void check_spans(const PanelProduct *product, int64_t cols) {
    const Closing *closing = product->closing;
    const int64_t last_row = product->rows - 1;
    const int64_t last_word = product->words - 1;
    if (last_row >= 0 && last_word >= 0) {
        CHECK_SPAN(product->left,
                   last_row * product->left_stride + last_word * product->left_step + 1);
        CHECK_SPAN(product->panel,
                   last_word * product->panel_stride + (product->halved ? cols / 2 : cols));
        CHECK_SPAN(product->sums, last_row * product->sums_stride + cols);
    }
    if (closing != NULL && closing->outliers.left != NULL) {
        CHECK_SPAN(closing->outliers.left, product->rows * OUTLIER_CHANNELS);
        CHECK_SPAN(closing->outliers.right, OUTLIER_CHANNELS * cols);
    }
    for (int64_t row = 0; closing != NULL && row <= last_row; row++) {
        CHECK_SPAN((char *)closing->out + row * closing->out_stride,
                   cols * (closing->to_bf16 ? 2 : 4));
    }
}

CHECKED_BY_SPANS ALWAYS_INLINE void multiply_panel_as(Packing packing,
                                                      const PanelProduct *product) {
    if (is_widened(packing) && product->halved) {
        multiply_tiles((TileKind){packing, true, .vectors = TILE_VECTORS}, product);
    } else {
        multiply_tiles((TileKind){packing, false, .vectors = TILE_VECTORS}, product);
    }
}

CHECKED_BY_SPANS __attribute__((noinline)) static void multiply_panel(Packing packing,
                                                                      const PanelProduct *product) {
    check_spans(product, PANEL_COLS);
    WITH_PACKING(multiply_panel_as, packing, product);
}

CHECKED_BY_SPANS ALWAYS_INLINE void multiply_part_as(bool bf16, const PanelProduct *product,
                                                     int64_t cols) {
    const Packing packing = bf16 ? PACKING_BF16 : PACKING_FP32;
    if (cols == VECTOR_LANES) {
        multiply_tiles((TileKind){packing, .vectors = 1}, product);
    } else if (TILE_VECTORS > 2 && cols == (int64_t)2 * VECTOR_LANES) {
        multiply_tiles((TileKind){packing, .vectors = 2}, product);
    } else if (TILE_VECTORS > 2) {
        multiply_tiles((TileKind){packing, .vectors = TILE_VECTORS - 1}, product);
    }
}

// The same in floats, for the first `cols` of a panel: some of its registers, but not all.
CHECKED_BY_SPANS __attribute__((noinline)) static void
multiply_part(Packing packing, const PanelProduct *product, int64_t cols) {
    check_spans(product, cols);
    SPECIALISED(multiply_part_as, HAS_BF16 && packing == PACKING_BF16, product, cols);
}
