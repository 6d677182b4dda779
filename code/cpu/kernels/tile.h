// The micro-kernel, and the words that it multiplies.
//
// The left operand is rows of words. The right operand is a panel, [words][PANEL_COLS], whose
// columns are one word each. Sums are rows of PANEL_COLS words: floats, or integers for int8. The
// kernel takes any number of rows and words but always whole panels, which packing pads with zeros.
#pragma once

#include "base/sanitizer.h"
#include "cpu/kernels/vector.h"

enum {
    TILE_ROWS = 6,
    PANEL_COLS = TILE_VECTORS * VECTOR_LANES,
    MAX_WORD_TERMS = 4,
    STREAM_AHEAD_WORDS = 512, // a single row uses each word of a panel once, straight from memory
};

#define INT8_OFFSET_WORD 0x80808080U // four zeros, as PACKING_INT8's left operand holds them

_Static_assert(BLOCK_WORDS * 127 * 127 < 1 << 24, "PACKING_INT8_AS_FP32 needs exact float sums");

static inline bool exact_in_bf16(Format format) {
    return format == FORMAT_BF16 || format_is_scaled(format);
}

ALWAYS_INLINE bool is_int8_packed_as(Packing packing) {
    return packing == INT8_PACKING;
}

static inline Packing packing_for(Format format) {
    if (format == FORMAT_INT8) {
        return INT8_PACKING;
    }
    return HAS_BF16 && exact_in_bf16(format) ? PACKING_BF16 : PACKING_FP32;
}

// Calls an ALWAYS_INLINE function with one of this instruction set's packings as a constant.
#define WITH_PACKING(function, packing, ...)                                                       \
    ((packing) == INT8_PACKING               ? function(INT8_PACKING, __VA_ARGS__)                 \
     : HAS_BF16 && (packing) == PACKING_BF16 ? function(PACKING_BF16, __VA_ARGS__)                 \
                                             : function(PACKING_FP32, __VA_ARGS__))

ALWAYS_INLINE int64_t word_terms(Packing packing) {
    if (packing == PACKING_INT8) {
        return 4;
    }
    return packing == PACKING_BF16 || packing == PACKING_INT8_AS_INT16 ? 2 : 1;
}

// Whether a packing gives its terms more room than an 8-bit or bf16 code needs.
ALWAYS_INLINE bool is_widened(Packing packing) {
    return packing != PACKING_INT8 && packing != PACKING_BF16;
}

static void halve_words(Packing packing, HalfWord *halves, const Word *words, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const uint32_t low_bytes = (words[i] & 0xffU) | (words[i] >> 8 & 0xff00U);
        halves[i] = (HalfWord)(packing == PACKING_INT8_AS_INT16 ? low_bytes : words[i] >> 16);
    }
}

// A code's bits in the low end of a word.
ALWAYS_INLINE uint32_t term_bits(Packing packing, float code) {
    switch (packing) {
    case PACKING_INT8: return (uint32_t)(int32_t)code & 0xffU;
    case PACKING_INT8_AS_INT16: return (uint32_t)(int32_t)code & 0xffffU;
    case PACKING_BF16: return float_to_bits(code) >> 16;
    default: return float_to_bits(code);
    }
}

// Sets term `i` of a line of words.
ALWAYS_INLINE void put_term(Packing packing, Word *words, int64_t i, uint32_t bits, bool left) {
    if (word_terms(packing) == 4) {
        ((uint8_t *)words)[i] = (uint8_t)(bits ^ (left ? INT8_OFFSET_WORD : 0));
    } else if (word_terms(packing) == 2) {
        ((HalfWord *)words)[i] = (HalfWord)bits;
    } else {
        words[i] = bits;
    }
}

ALWAYS_INLINE void pack_along_as(Packing packing, Word *restrict words, const float *restrict codes,
                                 int64_t count, bool left) {
    for (int64_t i = 0; i < count; i++) {
        put_term(packing, words, i, term_bits(packing, codes[i]), left);
    }
}

// Packs `count` codes, a whole number of words, that are consecutive terms of one sum.
static void pack_along(Packing packing, Word *words, const float *codes, int64_t count, bool left) {
    WITH_PACKING(pack_along_as, packing, words, codes, count, left);
}

// The same for a left operand whose codes are int8 already.
static void pack_int8_along(Word *restrict words, const int8_t *restrict codes, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (word_terms(INT8_PACKING) == 4) {
            ((uint8_t *)words)[i] = (uint8_t)((uint8_t)codes[i] ^ INT8_OFFSET_WORD);
        } else if (word_terms(INT8_PACKING) == 2) {
            ((int16_t *)words)[i] = (int16_t)codes[i];
        } else {
            words[i] = float_to_bits(codes[i]);
        }
    }
}

ALWAYS_INLINE void pack_across_as(Packing packing, Word *restrict words,
                                  const float *restrict codes, int64_t stride, int64_t count,
                                  bool left) {
    const uint32_t offset = packing == PACKING_INT8 && left ? INT8_OFFSET_WORD : 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t word = 0;
#pragma GCC unroll 4
        for (int64_t term = 0; term < word_terms(packing); term++) {
            word |= term_bits(packing, codes[term * stride + i])
                    << (term * 32 / word_terms(packing));
        }
        words[i] = word ^ offset;
    }
}

// Packs word_terms() rows of codes, `stride` apart, into one word for each of `count` columns.
static void pack_across(Packing packing, Word *words, const float *codes, int64_t stride,
                        int64_t count, bool left) {
    WITH_PACKING(pack_across_as, packing, words, codes, stride, count, left);
}

// sums[rows][PANEL_COLS] (+)= left[rows][words] * panel[words][PANEL_COLS]
typedef struct {
    const Word *left;
    int64_t left_stride;
    const Word *panel;
    int64_t panel_stride; // from one word's columns to the next's
    bool halved;          // the panel is of half words
    Word *sums;
    int64_t sums_stride;
    int64_t rows, words;
    bool add;
} PanelProduct;

typedef int32_t Integers __attribute__((vector_size(4 * VECTOR_LANES)));

CHECKED_BY_SPANS ALWAYS_INLINE void multiply_tile(bool halved, Packing packing, int rows,
                                                  const PanelProduct *product, int64_t first_row) {
    const Word *left = product->left + first_row * product->left_stride;
    Word *sums = product->sums + first_row * product->sums_stride;
    const int64_t sums_stride = product->sums_stride;
    const bool add = product->add;
    const bool via_floats = packing == PACKING_INT8_AS_FP32;

    Words tile[TILE_ROWS][TILE_VECTORS];
#pragma GCC unroll 32
    for (int i = 0; i < rows * TILE_VECTORS; i++) {
        const Words *old =
            (const Words *)(sums + i / TILE_VECTORS * sums_stride) + i % TILE_VECTORS;
        tile[i / TILE_VECTORS][i % TILE_VECTORS] = add && !via_floats ? *old : (Words){0};
    }
    const Word *panel = product->panel;
#pragma GCC unroll 2
    for (int64_t word = 0; word < product->words; word++, panel += product->panel_stride) {
        Words b[TILE_VECTORS];
#pragma GCC unroll 4
        for (int64_t v = 0; v < TILE_VECTORS; v++) {
            b[v] = halved ? widen(packing, (const HalfWord *)panel + v * VECTOR_LANES)
                          : ((const Words *)panel)[v];
        }
        if (rows == 1) {
            __builtin_prefetch(panel + STREAM_AHEAD_WORDS);
        }
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
            const Words a = (Words){0} + left[row * product->left_stride + word];
#pragma GCC unroll 4
            for (int v = 0; v < TILE_VECTORS; v++) {
                tile[row][v] = multiply_add(packing, tile[row][v], a, b[v]);
            }
        }
    }
#pragma GCC unroll 32
    for (int i = 0; i < rows * TILE_VECTORS; i++) {
        Words *out = (Words *)(sums + i / TILE_VECTORS * sums_stride) + i % TILE_VECTORS;
        Words result = tile[i / TILE_VECTORS][i % TILE_VECTORS];
        if (via_floats) {
            result = (Words) __builtin_convertvector((Floats)result, Integers);
            result += add ? *out : (Words){0};
        }
        *out = result;
    }
}

CHECKED_BY_SPANS ALWAYS_INLINE void multiply_tiles(bool halved, Packing packing,
                                                   const PanelProduct *product) {
    int64_t row = 0;
    for (; product->rows - row >= TILE_ROWS; row += TILE_ROWS) {
        multiply_tile(halved, packing, TILE_ROWS, product, row);
    }
    if (product->rows - row >= 4) {
        multiply_tile(halved, packing, 4, product, row);
        row += 4;
    }
    if (product->rows - row >= 2) {
        multiply_tile(halved, packing, 2, product, row);
        row += 2;
    }
    if (product->rows > row) {
        multiply_tile(halved, packing, 1, product, row);
    }
}

CHECKED_BY_SPANS ALWAYS_INLINE void multiply_panel_as(Packing packing,
                                                      const PanelProduct *product) {
    SPECIALISED(multiply_tiles, is_widened(packing) && product->halved, packing, product);
}

CHECKED_BY_SPANS __attribute__((noinline)) static void multiply_panel(Packing packing,
                                                                      PanelProduct product) {
    if (product.rows > 0 && product.words > 0) {
        const int64_t panel_words = product.halved ? PANEL_COLS / 2 : PANEL_COLS;
        CHECK_SPAN(product.left, (product.rows - 1) * product.left_stride + product.words);
        CHECK_SPAN(product.panel, (product.words - 1) * product.panel_stride + panel_words);
        CHECK_SPAN(product.sums, (product.rows - 1) * product.sums_stride + PANEL_COLS);
    }
    WITH_PACKING(multiply_panel_as, packing, &product);
}
