// Short cuts for the commonest operands, which go from their source to packed words in registers.
// Loading, rounding and fetching the next rows then overlap. The codes are those that round_values
// gives.
#pragma once

#include "cpu/kernels/matmul/panel.h"
#include "cpu/kernels/vector/convert.h"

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

// A register of a row's values from `i` on, times its factor.
ALWAYS_INLINE Floats scaled_lanes(Route route, DirectRow row, int64_t i) {
    const Floats values = load_lanes(route.source, row.data, i);
    return values * (route.source == FORMAT_INT8 ? row.scale : 1) * row.factor;
}

// Not yet saturated. `columns` are the lanes' own, for the dither.
ALWAYS_INLINE Integers int8_codes(Route route, DirectRow row, Floats scaled, Words columns) {
    if (!route.dithered) {
        return nearest_integers(scaled);
    }
    Integers noise;
    EACH_LANE (lane) {
        noise[lane] = (int32_t)dither_noise(row.key, columns[lane]);
    }
    const Floats uniform =
        fused(__builtin_convertvector(noise, Floats), all_lanes(0x1p-16F), all_lanes(0x1p-17F));
    return floor_integers(scaled + uniform);
}

// A register of a row's values from `i` on, as bf16 in the low half of each word.
ALWAYS_INLINE Words bf16_codes(Route route, DirectRow row, int64_t i) {
    if (route.source == FORMAT_BF16) {
        return widen_halves((const HalfWord *)row.data + i);
    }
    const Floats values = load_lanes(FORMAT_FP32, row.data, i);
    Words codes;
    EACH_LANE (lane) {
        codes[lane] = format_from_float(FORMAT_BF16, values[lane]);
    }
    return codes;
}

ALWAYS_INLINE void direct_along_as(Route route, Word *restrict words, DirectRow row, int64_t count,
                                   bool left) {
    const int64_t terms = word_terms(route_packing(route));
    Words columns = lane_numbers();
    for (int64_t first = 0; first < count; first += RUN) {
        prefetch_run(route, row, first);
        if (route.source == FORMAT_BF16 && route.target == FORMAT_BF16) {
            memcpy(words + first / terms, row.data + first * 2, (size_t)RUN * 2);
            continue;
        }
        for (int64_t i = first; i < first + RUN; i += terms * VECTOR_LANES) {
            Integers codes[MAX_WORD_TERMS];
            UNROLLED
            for (int64_t term = 0; term < terms; term++, columns += VECTOR_LANES) {
                const int64_t at = i + term * VECTOR_LANES;
                codes[term] = route.target == FORMAT_BF16
                                  ? (Integers)bf16_codes(route, row, at)
                                  : int8_codes(route, row, scaled_lanes(route, row, at), columns);
            }
            *(Words *)(words + i / terms) = words_along(route_packing(route), codes, left);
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
    int64_t panel_step; // in the words that they give, from PANEL_COLS columns to the next
} DirectRows;

ALWAYS_INLINE void direct_across_as(Route route, Word *restrict words, const DirectRows *source,
                                    bool left) {
    const int64_t terms = word_terms(route_packing(route));
    const DirectRows own = *source;
    Words columns = lane_numbers() + own.first_col;
    for (int64_t first = 0; first < own.cols; first += RUN) {
        UNROLLED
        for (int64_t term = 0; term < terms; term++) {
            prefetch_run(route, own.rows[term], first);
        }
        for (int64_t i = first; i < first + RUN; i += VECTOR_LANES, columns += VECTOR_LANES) {
            Integers codes[MAX_WORD_TERMS];
            UNROLLED
            for (int64_t term = 0; term < terms; term++) {
                const DirectRow row = own.rows[term];
                if (route.target == FORMAT_BF16) {
                    codes[term] = (Integers)bf16_codes(route, row, i);
                } else {
                    const Floats factors = load_lanes(FORMAT_FP32, own.col_factors, i);
                    codes[term] =
                        int8_codes(route, row, scaled_lanes(route, row, i) * factors, columns);
                }
            }
            Word *panel = words + (uint64_t)i / PANEL_COLS * (uint64_t)own.panel_step;
            *(Words *)(panel + (i & (PANEL_COLS - 1))) =
                words_across(route_packing(route), codes, left);
        }
    }
}

// As pack_across.
static void direct_across(Route route, Word *words, const DirectRows *source, bool left) {
    WITH_ROUTE(direct_across_as, route, words, source, left);
}
