// The sums that attention takes over tokens: O and dQ over the keys, dK and dV over the queries. In
// fp8 each token has a running peak of the tiles that it takes in, whose scale is its sums' unit.
#pragma once

#include "cpu/kernels/attention/tiles.h"

typedef struct {
    int64_t first; // the key of row 0
    int64_t width;
    float *sums;  // [keys][width], or [width][BLOCK_QUERIES]
    float *peaks; // [keys], or [BLOCK_QUERIES]
} HeadSums;

static HeadSums head_sums_take(Arena *arena, int64_t tokens, int64_t width) {
    HeadSums sums = {.width = width, .sums = ARENA_TAKE(arena, float, tokens *width)};
    sums.peaks = ARENA_TAKE(arena, float, tokens);
    return sums;
}

static void clear_sums(const HeadSums *sums, int64_t tokens) {
    fill(sums->sums, 0, tokens * sums->width);
    fill(sums->peaks, 0, tokens);
}

// Raises a running peak, and returns what brings the sums so far to its scale.
static inline float raise_running_peak(float *peak, float tile_peak) {
    const float old = *peak;
    *peak = peak_with(old, tile_peak);
    return *peak > old ? old / *peak : 1;
}

ALWAYS_INLINE void rescale_queries(const HeadSums *sums, int64_t query, Floats factors) {
    float *column = sums->sums + query;
    for (int64_t channel = sums->width; channel > 0; channel--, column += BLOCK_QUERIES) {
        *(Floats *)column *= factors;
    }
}

// In fp8, the largest magnitude in each query's column, with the keys' scales folded in.
static void raise_query_peaks(float *peaks, const float *tile, const PackedHead *keys,
                              KeyRange range) {
    for (int64_t key = range.first; key < range.end; key++, tile += BLOCK_QUERIES) {
        raise_peaks(peaks, tile, keys->scales[key], BLOCK_QUERIES);
    }
}

// Rounds a tile to a 16-bit format, or leaves an fp32 one where it is.
static const float *round_unscaled_tile(const Tiling *tiling, const float *tile,
                                        const Outline *outline) {
    const Format format = tiling->shape->format;
    if (format == FORMAT_FP32) {
        return tile;
    }
    EACH_BAND (band, outline->by_key, outline->key_bands) {
        EACH_KEY (key, band) {
            const int64_t first = tile_index(outline, key, band->first_query);
            if (format == FORMAT_FP16) {
                round_values(tiling->rounded + first, tile + first,
                             (Rounding){.format = format, .factor = 1}, band->queries);
                continue;
            }
            EACH_REGISTER (i, first, band->queries) {
                const Words pair = narrow_across((Floats){0}, load_lanes(FORMAT_FP32, tile, i));
                store_lanes(FORMAT_FP32, tiling->rounded, i, (Floats)pair);
            }
        }
    }
    return tiling->rounded;
}

// Rounds a tile to fp8, with the keys' scales folded in and a running scale for each query.
static const float *round_tile_by_query(const Tiling *tiling, const HeadSums *sums,
                                        const float *tile, const PackedHead *keys, KeyRange range) {
    float peaks[BLOCK_QUERIES] = {0};
    float factors[BLOCK_QUERIES];
    float to_code[BLOCK_QUERIES];
    raise_query_peaks(peaks, tile, keys, range);
    for (int i = 0; i < BLOCK_QUERIES; i++) {
        factors[i] = raise_running_peak(&sums->peaks[i], peaks[i]);
        to_code[i] = scale_for_peak(FORMAT_E4M3, sums->peaks[i]).to_code;
    }
    EACH_REGISTER (query, 0, BLOCK_QUERIES) {
        rescale_queries(sums, query, load_lanes(FORMAT_FP32, factors, query));
    }
    for (int64_t row = 0; row < range.end - range.first; row++) {
        const Rounding rounding = {FORMAT_E4M3, keys->scales[range.first + row],
                                   .col_factors = to_code};
        round_values(tiling->rounded + row * BLOCK_QUERIES, tile + row * BLOCK_QUERIES, rounding,
                     BLOCK_QUERIES);
    }
    return tiling->rounded;
}

// A tile as [key words][BLOCK_QUERIES]. Packing as bf16 also rounds to it.
static const Word *pack_tile_by_query(const Tiling *tiling, const HeadSums *sums, const float *tile,
                                      const Outline *outline, const PackedHead *keys) {
    if (tiling->scaled) {
        tile = round_tile_by_query(tiling, sums, tile, keys, outline->keys);
    }
    if (!HAS_BF16 || tiling->packing != PACKING_BF16) {
        return (const Word *)(tiling->scaled ? tile : round_unscaled_tile(tiling, tile, outline));
    }
    Word *packed = tiling->packed;
    EACH_BAND (band, outline->by_query, outline->query_bands) {
        const int64_t end = tile_index(outline, band->keys.end, 0);
        EACH_REGISTER (query, band->first_query, band->queries) {
            for (int64_t row = tile_index(outline, band->keys.first, 0); row < end;
                 row += (int64_t)2 * BLOCK_QUERIES) {
                *(Words *)(packed + row / 2 + query) =
                    narrow_across(load_lanes(FORMAT_FP32, tile, row + query),
                                  load_lanes(FORMAT_FP32, tile, row + BLOCK_QUERIES + query));
            }
        }
    }
    return packed;
}

// sums[channel][query] += keys[channel][key] * tile[key][query]
static void add_to_queries(const Tiling *tiling, const HeadSums *sums, const float *tile,
                           const Outline *outline, const PackedHead *keys) {
    const Word *packed = pack_tile_by_query(tiling, sums, tile, outline, keys);
    EACH_BAND (band, outline->by_key, outline->key_bands) {
        PanelProduct product = {
            .left = keys->over_tokens + band->keys.first / tiling->terms,
            .left_stride = keys->token_words,
            .panel = packed + tile_index(outline, band->keys.first, 0) / tiling->terms +
                     band->first_query,
            .panel_stride = BLOCK_QUERIES,
            .sums = (Word *)sums->sums + band->first_query,
            .sums_stride = BLOCK_QUERIES,
            .rows = sums->width,
            .words = (band->keys.end - band->keys.first) / tiling->terms,
            .add = true,
        };
        multiply_wide(tiling, &product, band->queries);
    }
}

// Folds the queries' scales into a tile, which it leaves in tiling->rounded, and raises each key's
// running peak.
static void follow_key_peaks(const Tiling *tiling, const HeadSums *sums, const float *tile,
                             const PackedHead *queries, KeyRange range) {
    memcpy(tiling->rounded, tile, (size_t)(range.end - range.first) * BLOCK_QUERIES * sizeof *tile);
    for (int64_t key = range.first; key < range.end; key++) {
        float *row = tiling->rounded + (key - range.first) * BLOCK_QUERIES;
        multiply_by(row, queries->scales, BLOCK_QUERIES);
        float *own = sums->sums + (key - sums->first) * sums->width;
        const float factor =
            raise_running_peak(&sums->peaks[key - sums->first], peak_of(row, BLOCK_QUERIES));
        scale_into(own, own, factor, factor != 1 ? sums->width : 0);
    }
}

static const float *round_tile_by_key(const Tiling *tiling, const HeadSums *sums, const float *tile,
                                      const PackedHead *queries, KeyRange range) {
    follow_key_peaks(tiling, sums, tile, queries, range);
    for (int64_t key = range.first; key < range.end; key++) {
        float *row = tiling->rounded + (key - range.first) * BLOCK_QUERIES;
        const float to_code = scale_for_peak(FORMAT_E4M3, sums->peaks[key - sums->first]).to_code;
        round_values(row, row, (Rounding){.format = FORMAT_E4M3, .factor = to_code}, BLOCK_QUERIES);
    }
    return tiling->rounded;
}

// A tile as [keys][query words]. Packing as bf16 also rounds to it.
static const Word *pack_tile_by_key(const Tiling *tiling, const HeadSums *sums, const float *tile,
                                    const Outline *outline, const PackedHead *queries) {
    if (tiling->scaled) {
        tile = round_tile_by_key(tiling, sums, tile, queries, outline->keys);
    }
    if (!HAS_BF16 || tiling->packing != PACKING_BF16) {
        return (const Word *)(tiling->scaled ? tile : round_unscaled_tile(tiling, tile, outline));
    }
    Word *packed = tiling->packed;
    EACH_BAND (band, outline->by_query, outline->query_bands) {
        EACH_REGISTER (query, band->first_query, band->queries) {
            const int64_t end = tile_index(outline, band->keys.end, query);
            for (int64_t i = tile_index(outline, band->keys.first, query); i < end;
                 i += BLOCK_QUERIES) {
                store_lanes(FORMAT_BF16, packed, i, load_lanes(FORMAT_FP32, tile, i));
            }
        }
    }
    return packed;
}

// sums[key][channel] += tile[key][query] * queries[query][channel]
static void add_to_keys(const Tiling *tiling, const HeadSums *sums, const float *tile,
                        const Outline *outline, const PackedHead *queries) {
    const int64_t width = sums->width;
    const Word *packed = pack_tile_by_key(tiling, sums, tile, outline, queries);
    EACH_BAND (band, outline->by_key, outline->key_bands) {
        PanelProduct product = {
            .left =
                packed + tile_index(outline, band->keys.first, band->first_query) / tiling->terms,
            .left_stride = BLOCK_QUERIES / tiling->terms,
            .panel = queries->over_tokens + band->first_query / tiling->terms * width,
            .panel_stride = width,
            .sums = (Word *)sums->sums + (band->keys.first - sums->first) * width,
            .sums_stride = width,
            .rows = band->keys.end - band->keys.first,
            .words = band->queries / tiling->terms,
            .add = true,
        };
        multiply_wide(tiling, &product, width);
    }
}

ALWAYS_INLINE void store_sums_as(Style style, const Tiling *tiling, const HeadSums *sums,
                                 float factor, const float *divisors, Tensor view) {
    for (int64_t token = 0; token < view.rows; token++) {
        const float unit =
            tiling->scaled ? scale_for_peak(FORMAT_E4M3, sums->peaks[token]).to_value : 1;
        const float scale = (divisors != NULL ? factor / divisors[token] : factor) * unit;
        const float *own = sums->sums + token * view.cols;
        const Row out = output_row(style.kept, tiling->codes, &view, token);
        EACH_REGISTER (i, 0, view.cols) {
            write_lanes(out, i, load_lanes(FORMAT_FP32, own, i) * scale);
        }
        close_row(out, &view, token);
    }
}

// Writes each key's finished sums, times `factor` and over its divisor if there are any.
static void store_key_sums(const Tiling *tiling, const HeadSums *sums, float factor,
                           const float *divisors, Tensor view) {
    WITH_STYLE(store_sums_as, false, is_bf16(&view), tiling, sums, factor, divisors, view);
}

// Likewise each query's.
static void store_query_sums(const Tiling *tiling, const HeadSums *sums, float factor,
                             const float *divisors, Tensor view) {
    HeadSums transposed = *sums;
    transposed.sums = (float *)tiling->staged;
    transpose(tiling->staged, sums->width, (const Word *)sums->sums, BLOCK_QUERIES, sums->width,
              BLOCK_QUERIES);
    store_key_sums(tiling, &transposed, factor, divisors, view);
}
