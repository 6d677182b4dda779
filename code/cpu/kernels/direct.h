// Short cuts for the commonest operands, which go from their source to packed words with no row of
// floats between. Loading, rounding and fetching the next rows then overlap. The bits are those
// that round_values and the packing functions give.
#pragma once

#include "cpu/kernels/convert.h"
#include "cpu/kernels/tile.h"

enum { RUN = 64 }; // values taken at a time: a cache line of the narrowest format

typedef struct {
    Format source, target;
    bool dithered;
} Route;

// Calls an ALWAYS_INLINE function with a route that is_direct as a constant.
#define WITH_ROUTE(function, route, ...)                                                           \
    ((route).source == FORMAT_INT8   ? function((Route){FORMAT_INT8, FORMAT_INT8, 0}, __VA_ARGS__) \
     : (route).source == FORMAT_BF16 ? WITH_TARGET(function, FORMAT_BF16, route, __VA_ARGS__)      \
                                     : WITH_TARGET(function, FORMAT_FP32, route, __VA_ARGS__))
#define WITH_TARGET(function, source, route, ...)                                                  \
    (HAS_BF16 && (route).target == FORMAT_BF16                                                     \
         ? function((Route){source, FORMAT_BF16, false}, __VA_ARGS__)                              \
     : (route).dithered ? function((Route){source, FORMAT_INT8, true}, __VA_ARGS__)                \
                        : function((Route){source, FORMAT_INT8, false}, __VA_ARGS__))

static inline bool is_direct(Route route, const Tensor *tensor) {
    const bool to_int8 = route.target == FORMAT_INT8;
    if (tensor->cols % RUN != 0 || tensor->col_scales != NULL) {
        return false;
    }
    if (route.source == FORMAT_INT8) {
        return to_int8 && !route.dithered;
    }
    return (route.source == FORMAT_BF16 || route.source == FORMAT_FP32) &&
           tensor->row_scales == NULL &&
           (to_int8 || (HAS_BF16 && route.target == FORMAT_BF16 && !route.dithered));
}

// A row on its way to being packed.
typedef struct {
    const char *data, *ahead; // its values, and as many to fetch meanwhile
    float scale;              // of an int8 source
    float factor;
    uint32_t key; // of the dither
} DirectRow;

static inline DirectRow direct_row(const Tensor *tensor, int64_t row, Rounding rounding) {
    const int64_t ahead = min_i64(row + MAX_WORD_TERMS, tensor->rows - 1);
    return (DirectRow){tensor_row_data(tensor, row), tensor_row_data(tensor, ahead),
                       row_scale(tensor, row), rounding.factor, rounding.row_key};
}

ALWAYS_INLINE Packing route_packing(Route route) {
    return route.target == FORMAT_INT8 ? INT8_PACKING : PACKING_BF16;
}

ALWAYS_INLINE void prefetch_run(Route route, DirectRow row, int64_t first) {
    const int64_t bytes = format_bytes(route.source);
    prefetch_bytes(row.ahead + first * bytes, RUN * bytes);
}

// The term_bits of a row's value `i`. `column` is where that stands for the dither.
ALWAYS_INLINE uint32_t direct_term(Route route, DirectRow row, int64_t i, float col_factor,
                                   uint32_t column) {
    const float value = value_at(route.source, row.data, i);
    if (route.target == FORMAT_BF16) {
        return route.source == FORMAT_BF16 ? float_to_bits(value) >> 16
                                           : format_from_float(FORMAT_BF16, value);
    }
    const float scaled =
        (route.source == FORMAT_INT8 ? value * row.scale : value) * row.factor * col_factor;
    if (route.dithered) {
        const uint32_t noise = dither_noise(row.key, column);
        return term_bits(INT8_PACKING, format_round_dithered(FORMAT_INT8, scaled, noise));
    }
    return is_int8_packed_as(PACKING_INT8)
               ? fitted_int8_bits(scaled)
               : term_bits(INT8_PACKING, format_round(FORMAT_INT8, scaled));
}

ALWAYS_INLINE void direct_along_as(Route route, Word *restrict words, DirectRow row, int64_t count,
                                   bool left) {
    for (int64_t first = 0; first < count; first += RUN) {
        prefetch_run(route, row, first);
#pragma omp simd
        for (int32_t i = 0; i < RUN; i++) {
            const uint32_t column = (uint32_t)first + (uint32_t)i;
            put_term(route_packing(route), words, first + i,
                     direct_term(route, row, first + i, 1, column), left);
        }
    }
}

// As pack_along, for a whole row.
static void direct_along(Route route, Word *words, DirectRow row, int64_t count, bool left) {
    WITH_ROUTE(direct_along_as, route, words, row, count, left);
}

// word_terms() rows that give one word for each column.
typedef struct {
    DirectRow rows[MAX_WORD_TERMS];
    const float *col_factors; // for int8
    uint32_t first_col;       // for the dither
    int64_t cols;
} DirectRows;

// One row's bits in the word of column `i`; none if the word has fewer terms.
ALWAYS_INLINE uint32_t placed_term(Route route, const DirectRows *source, int64_t term, int64_t i,
                                   uint32_t column) {
    const int64_t terms = word_terms(route_packing(route));
    const float factor = route.target == FORMAT_INT8 ? source->col_factors[i] : 1;
    return term < terms
               ? direct_term(route, source->rows[term], i, factor, column) << (term * 32 / terms)
               : 0;
}

ALWAYS_INLINE void direct_across_as(Route route, Word *restrict words, const DirectRows *source,
                                    bool left) {
    const Packing packing = route_packing(route);
    const uint32_t offset = packing == PACKING_INT8 && left ? INT8_OFFSET_WORD : 0;
    const DirectRows own = *source;
    for (int64_t first = 0; first < own.cols; first += RUN) {
#pragma GCC unroll 4
        for (int64_t term = 0; term < word_terms(packing); term++) {
            prefetch_run(route, own.rows[term], first);
        }
#pragma omp simd
        for (int32_t i = 0; i < RUN; i++) {
            const uint32_t column = own.first_col + (uint32_t)first + (uint32_t)i;
            // clang does not vectorise this as a loop over the terms.
            words[first + i] = offset ^ (placed_term(route, &own, 0, first + i, column) |
                                         placed_term(route, &own, 1, first + i, column) |
                                         placed_term(route, &own, 2, first + i, column) |
                                         placed_term(route, &own, 3, first + i, column));
        }
    }
}

// As pack_across.
static void direct_across(Route route, Word *words, const DirectRows *source, bool left) {
    WITH_ROUTE(direct_across_as, route, words, source, left);
}
