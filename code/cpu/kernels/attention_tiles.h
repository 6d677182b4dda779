// The pieces that attention's two directions share.
//
// A task is one key-value head of one sequence. It rounds and packs that head's keys and values
// once, and then takes the queries a block at a time. A block meets only the keys that it can see,
// a tile at a time. A tile is [keys][BLOCK_QUERIES]: with the queries along the vector lanes,
// softmax needs no sums across lanes.
#pragma once

#include "cpu/kernels/direct.h"

enum {
    BLOCK_QUERIES = PANEL_COLS > 32 ? PANEL_COLS : 32,
    TILE_KEYS = 16 * TILE_ROWS,
    TILE_FLOATS = TILE_KEYS * BLOCK_QUERIES,
    MAX_HEAD_WIDTH = 128,
};

// One head of a run of tokens, rounded and packed for the products that it takes part in.
typedef struct {
    float *scales;    // [tokens]
    Word *by_token;   // [tokens][head words]: for sums over the head's width
    Word *by_channel; // [token words][head width]: for sums over the tokens
    Word *transposed; // one of those two, transposed
    int64_t stride;   // of `transposed`
} PackedHead;

// What a task works with.
typedef struct {
    const AttentionShape *shape;
    Packing packing;
    bool scaled;        // the format is fp8
    int64_t terms;      // in a word
    int64_t head_words; // in a head
    int64_t keys;       // in a sequence
    float *codes;       // [MAX_WORD_TERMS][MAX_HEAD_WIDTH]: rows on their way to being packed
    float *rounded;     // a tile, likewise
    Word *packed;       // a tile's words
} Tiling;

// Up to BLOCK_QUERIES queries of one head.
typedef struct {
    int64_t first_token; // its first row in q
    int64_t count;
    int64_t position;             // of its first query, counted from the first key
    KeyRange keys;                // all that any query sees, from a whole word on
    int32_t first[BLOCK_QUERIES]; // each query's own keys; none for the padding
    int32_t end[BLOCK_QUERIES];
} QueryBlock;

static Tiling tiling_take(Arena *arena, const AttentionShape *shape) {
    Tiling tiling = {
        .shape = shape,
        .packing = packing_for(shape->format),
        .scaled = format_is_scaled(shape->format),
        .keys = shape->past + shape->length,
    };
    tiling.terms = word_terms(tiling.packing);
    tiling.head_words = shape->head_width / tiling.terms;
    tiling.codes = ARENA_TAKE(arena, float, (int64_t)MAX_WORD_TERMS *MAX_HEAD_WIDTH);
    tiling.rounded = ARENA_TAKE(arena, float, TILE_FLOATS);
    tiling.packed = ARENA_TAKE(arena, Word, TILE_FLOATS);
    return tiling;
}

// Every layout has room for any format, so that one size serves all the shapes of a workload.
static PackedHead packed_head_take(Arena *arena, int64_t tokens) {
    const int64_t padded = round_up(tokens, 32) + 16;
    PackedHead head = {.scales = ARENA_TAKE(arena, float, padded)};
    head.by_token = ARENA_TAKE(arena, Word, padded * MAX_HEAD_WIDTH);
    head.by_channel = ARENA_TAKE(arena, Word, padded * MAX_HEAD_WIDTH);
    head.transposed = ARENA_TAKE(arena, Word, padded * MAX_HEAD_WIDTH);
    return head;
}

// One head's columns of some rows.
static inline Tensor head_view(const Tensor *tensor, const AttentionShape *shape, int64_t head,
                               int64_t first_row, int64_t rows) {
    const Tensor columns = tensor_cols(*tensor, head * shape->head_width, shape->head_width);
    return tensor_rows(columns, first_row, rows);
}

// Gives a token's codes and returns their scale. Tokens past the end are zeros.
static float round_head(float *codes, Format format, const Tensor *view, int64_t token) {
    if (token >= view->rows) {
        fill(codes, 0, view->cols);
        return 0;
    }
    load_row(codes, view, token);
    const Scale scale = scale_of(format, codes, view->cols);
    if (format != view->format && format != FORMAT_FP32) {
        round_values(codes, codes, (Rounding){.format = format, .factor = scale.to_code},
                     view->cols);
    }
    return scale.to_value;
}

// Packs a word's tokens, if they are in bf16 already and the multiplier takes them so.
static bool copy_bf16_tokens(const Tiling *tiling, const PackedHead *head, const Tensor *view,
                             int64_t word) {
    const Route route = {view->format, tiling->shape->format, false};
    if (route.source != FORMAT_BF16 || route.target != FORMAT_BF16 || !is_direct(route, view) ||
        2 * word + 2 > view->rows) {
        return false;
    }
    const HalfWord *restrict even = tensor_row_data(view, 2 * word);
    const HalfWord *restrict odd = tensor_row_data(view, 2 * word + 1);
    HalfWord *restrict by_token = (HalfWord *)(head->by_token + word * view->cols);
    Word *restrict by_channel = head->by_channel + word * view->cols;
    const int64_t cols = view->cols;
    for (int64_t first = 0; first < cols; first += RUN) {
#pragma omp simd
        for (int64_t i = first; i < first + RUN; i++) {
            by_token[i] = even[i];
            by_token[cols + i] = odd[i];
            by_channel[i] = even[i] | (uint32_t)odd[i] << 16;
        }
    }
    head->scales[2 * word] = head->scales[2 * word + 1] = 1;
    return true;
}

// Fills `scales`, `by_token` and `by_channel` for `count` tokens, rounded up to a whole word.
static void pack_head(const Tiling *tiling, const PackedHead *head, const Tensor *view,
                      int64_t count) {
    for (int64_t word = 0; word < ceil_div(count, tiling->terms); word++) {
        enum { TOKENS_AHEAD = 16 };
        const int64_t ahead = word * tiling->terms + TOKENS_AHEAD;
        for (int64_t row = ahead; row < min_i64(ahead + tiling->terms, view->rows); row++) {
            prefetch_bytes(tensor_row_data(view, row), view->cols * format_bytes(view->format));
        }
        if (copy_bf16_tokens(tiling, head, view, word)) {
            continue;
        }
        for (int64_t term = 0; term < tiling->terms; term++) {
            const int64_t token = word * tiling->terms + term;
            float *codes = tiling->codes + term * MAX_HEAD_WIDTH;
            head->scales[token] = round_head(codes, tiling->shape->format, view, token);
            pack_along(tiling->packing, head->by_token + token * tiling->head_words, codes,
                       view->cols, true);
        }
        pack_across(tiling->packing, head->by_channel + word * view->cols, tiling->codes,
                    MAX_HEAD_WIDTH, view->cols, false);
    }
}

// Packs a sequence's keys or values. `transposed` is [head width][key words], if it is wanted.
static void pack_keys(const Tiling *tiling, PackedHead *head, const Tensor *view, bool transposed) {
    const int64_t words = ceil_div(tiling->keys, tiling->terms);
    pack_head(tiling, head, view, tiling->keys);
    head->stride = round_up(words, 16) | 16;
    if (transposed) {
        transpose(head->transposed, head->stride, head->by_channel, view->cols, words, view->cols);
    }
}

// Packs a block's queries or output gradients. `transposed` is [head words][BLOCK_QUERIES].
static void pack_queries(const Tiling *tiling, PackedHead *head, const Tensor *view) {
    pack_head(tiling, head, view, BLOCK_QUERIES);
    head->stride = BLOCK_QUERIES;
    transpose(head->transposed, BLOCK_QUERIES, head->by_token, tiling->head_words, BLOCK_QUERIES,
              tiling->head_words);
}

static QueryBlock query_block(const Tiling *tiling, const int32_t *starts, int64_t sequence,
                              int64_t first_query) {
    const AttentionShape *shape = tiling->shape;
    QueryBlock block = {
        .first_token = sequence * shape->length + first_query,
        .count = min_i64(BLOCK_QUERIES, shape->length - first_query),
        .position = shape->past + first_query,
    };
    for (int64_t i = 0; i < block.count; i++) {
        const KeyRange own =
            attention_visible(shape, block.position + i, starts[block.first_token + i]);
        block.first[i] = (int32_t)own.first;
        block.end[i] = (int32_t)own.end;
    }
    block.keys.first = block.first[0] / tiling->terms * tiling->terms;
    block.keys.end = round_up(block.end[block.count - 1], tiling->terms);
    return block;
}

// The tile of a block's keys that starts at `first`.
static inline KeyRange tile_keys(const QueryBlock *block, int64_t first) {
    return (KeyRange){first, min_i64(first + TILE_KEYS, block->keys.end)};
}

// A product that is `cols` wide, whose right operand and sums are plain rows.
static void multiply_rows(const Tiling *tiling, PanelProduct product, int64_t cols) {
    product.panel_stride = product.sums_stride = cols;
    for (int64_t col = 0; col < cols; col += PANEL_COLS) {
        multiply_panel(tiling->packing, product);
        product.panel += PANEL_COLS;
        product.sums += PANEL_COLS;
    }
}

// tile[key][query] = keys[key] . queries[query], without their scales
static void dot_tile(const Tiling *tiling, void *tile, const PackedHead *keys, KeyRange range,
                     const PackedHead *queries) {
    const PanelProduct product = {
        .left = keys->by_token + range.first * tiling->head_words,
        .left_stride = tiling->head_words,
        .panel = queries->transposed,
        .sums = tile,
        .rows = range.end - range.first,
        .words = tiling->head_words,
    };
    multiply_rows(tiling, product, BLOCK_QUERIES);
}

// The scores, with minus infinity for the keys that a query cannot see.
static void score_tile(const Tiling *tiling, float *restrict tile, const PackedHead *keys,
                       KeyRange range, const PackedHead *queries, const QueryBlock *block) {
    dot_tile(tiling, tile, keys, range, queries);
    const float slope = tiling->shape->slope * (float)M_LN2;
    const float *restrict query_scales = queries->scales;
    for (int32_t key = (int32_t)range.first; key < range.end; key++, tile += BLOCK_QUERIES) {
        const float scale = tiling->shape->scale * keys->scales[key];
        const int32_t distance = (int32_t)block->position - key;
#pragma omp simd
        for (int32_t i = 0; i < BLOCK_QUERIES; i++) {
            const float score = tile[i] * scale * query_scales[i] - slope * (float)(distance + i);
            const bool visible = (key >= block->first[i]) & (key < block->end[i]);
            tile[i] = visible ? score : -INFINITY;
        }
    }
}

// Sums of fp8 products are kept in units of their left operand's scale. Raises the peak that sets
// that scale, and returns the factor that brings the sums so far to the new one.
static inline float raise_running_peak(float *peak, float tile_peak) {
    const float old = *peak;
    *peak = peak_with(old, tile_peak);
    return *peak > old ? old / *peak : 1;
}

// A sum over keys for each query of a block: O or dQ.
typedef struct {
    float *sums;                // [head width][BLOCK_QUERIES]
    float peaks[BLOCK_QUERIES]; // in fp8, of each query's left operand
} QuerySums;

static void rescale_query_sums(const Tiling *tiling, const QuerySums *sums, const float *factors) {
    for (int64_t channel = 0; channel < tiling->shape->head_width; channel++) {
        multiply_by(sums->sums + channel * BLOCK_QUERIES, factors, BLOCK_QUERIES);
    }
}

static void raise_query_peaks(float *peaks, const float *tile, const PackedHead *keys,
                              KeyRange range) {
    for (int64_t key = range.first; key < range.end; key++, tile += BLOCK_QUERIES) {
        raise_peaks(peaks, tile, keys->scales[key], BLOCK_QUERIES);
    }
}

// Rounds a tile to a 16-bit format, or leaves an fp32 one where it is.
static const float *round_unscaled_tile(const Tiling *tiling, const float *tile, int64_t keys) {
    if (tiling->shape->format == FORMAT_FP32) {
        return tile;
    }
    const Rounding rounding = {.format = tiling->shape->format, .factor = 1};
    round_values(tiling->rounded, tile, rounding, keys * BLOCK_QUERIES);
    return tiling->rounded;
}

// Rounds a tile to fp8, with the keys' scales folded in and a running scale for each query.
static const float *round_tile_by_query(const Tiling *tiling, QuerySums *sums, const float *tile,
                                        const PackedHead *keys, KeyRange range) {
    float peaks[BLOCK_QUERIES] = {0};
    float factors[BLOCK_QUERIES];
    float to_code[BLOCK_QUERIES];
    raise_query_peaks(peaks, tile, keys, range);
    for (int i = 0; i < BLOCK_QUERIES; i++) {
        factors[i] = raise_running_peak(&sums->peaks[i], peaks[i]);
        to_code[i] = scale_for_peak(FORMAT_E4M3, sums->peaks[i]).to_code;
    }
    rescale_query_sums(tiling, sums, factors);
    for (int64_t row = 0; row < range.end - range.first; row++) {
        const Rounding rounding = {FORMAT_E4M3, keys->scales[range.first + row],
                                   .col_factors = to_code};
        round_values(tiling->rounded + row * BLOCK_QUERIES, tile + row * BLOCK_QUERIES, rounding,
                     BLOCK_QUERIES);
    }
    return tiling->rounded;
}

// Whether a tile is rounded by narrow_products.
static inline bool is_native_bf16(const Tiling *tiling) {
    return HAS_BF16 && tiling->shape->format == FORMAT_BF16;
}

// A tile as a right operand: [key words][BLOCK_QUERIES].
static const Word *pack_tile_by_query(const Tiling *tiling, QuerySums *sums, const float *tile,
                                      const PackedHead *keys, KeyRange range) {
    const int64_t count = range.end - range.first;
    if (is_native_bf16(tiling)) {
        for (int64_t word = 0; word < count / 2; word++) {
            HalfWord halves[2][BLOCK_QUERIES];
            narrow_products((HalfWord *)halves, tile + 2 * word * BLOCK_QUERIES,
                            (int64_t)2 * BLOCK_QUERIES);
            Word *restrict words = tiling->packed + word * BLOCK_QUERIES;
#pragma omp simd
            for (int i = 0; i < BLOCK_QUERIES; i++) {
                words[i] = halves[0][i] | (uint32_t)halves[1][i] << 16;
            }
        }
        return tiling->packed;
    }
    const float *codes = tiling->scaled ? round_tile_by_query(tiling, sums, tile, keys, range)
                                        : round_unscaled_tile(tiling, tile, count);
    for (int64_t word = 0; tiling->terms > 1 && word < count / tiling->terms; word++) {
        pack_across(tiling->packing, tiling->packed + word * BLOCK_QUERIES,
                    codes + word * tiling->terms * BLOCK_QUERIES, BLOCK_QUERIES, BLOCK_QUERIES,
                    false);
    }
    return tiling->terms > 1 ? tiling->packed : (const Word *)codes;
}

// sums[channel][query] += keys[key][channel] * tile[key][query]
static void add_to_queries(const Tiling *tiling, QuerySums *sums, const float *tile,
                           const PackedHead *keys, KeyRange range) {
    const int64_t count = range.end - range.first;
    const PanelProduct product = {
        .left = keys->transposed + range.first / tiling->terms,
        .left_stride = keys->stride,
        .panel = pack_tile_by_query(tiling, sums, tile, keys, range),
        .sums = (Word *)sums->sums,
        .rows = tiling->shape->head_width,
        .words = count / tiling->terms,
        .add = true,
    };
    multiply_rows(tiling, product, BLOCK_QUERIES);
}

// Writes factors[query] times the finished sums to the rows of `view`.
static void store_query_sums(const Tiling *tiling, const QuerySums *sums, const float *factors,
                             const Tensor *view) {
    _Static_assert(TILE_KEYS >= MAX_HEAD_WIDTH / 2, "half the queries fit in a tile's buffer");
    for (int64_t first = 0; first < view->rows; first += BLOCK_QUERIES / 2) {
        const int64_t count = min_i64(BLOCK_QUERIES / 2, view->rows - first);
        transpose((Word *)tiling->rounded, view->cols, (const Word *)sums->sums + first,
                  BLOCK_QUERIES, view->cols, count);
        for (int64_t i = first; i < first + count; i++) {
            float *row = tiling->rounded + (i - first) * view->cols;
            const float scale = scale_for_peak(tiling->shape->format, sums->peaks[i]).to_value;
            scale_into(row, row, factors[i] * scale, view->cols);
            store_row(view, i, row);
        }
    }
}
