// What a block of queries gives to attention's gradients. Each tile's probabilities are recomputed
// from the stored log-sums.
//
// The two fp8 variants are the same code. Both keep running peaks; the two-pass one has raised them
// to their final values in a sweep of its own, so its sums are never rescaled.
#pragma once

#include "cpu/kernels/attention/sums.h"

typedef struct {
    QueryBlock queries;
    PackedHead q, d_out;
    float log_sums[BLOCK_QUERIES], deltas[BLOCK_QUERIES];
} OpenBlock;

// Room for some.
typedef struct {
    OpenBlock *items;
    PackedHead q, d_out;
} OpenBlocks;

static OpenBlocks open_blocks_take(Arena *arena, const Tiling *tiling, int64_t count) {
    OpenBlocks blocks = {.items = ARENA_TAKE(arena, OpenBlock, count)};
    blocks.q = packed_blocks_take(arena, tiling, count, tiling->shape->head_width, BOTH_WAYS);
    blocks.d_out = packed_blocks_take(arena, tiling, count, tiling->shape->value_width, BOTH_WAYS);
    return blocks;
}

// dO . O, from the rounded dO.
static float delta_of(const Tiling *tiling, const Tensor *d_out, const Tensor *out, int64_t token) {
    if (is_ready_bf16(tiling, d_out) && is_bf16(out)) {
        return group_dot(row_in_place(FORMAT_BF16, d_out, token),
                         row_in_place(FORMAT_BF16, out, token), 0, out->cols);
    }
    const float scale = round_head(tiling->codes, tiling->shape->format, d_out, token);
    return dot(tiling->codes, read_row(tiling->codes + MAX_HEAD_WIDTH, out, token), out->cols) *
           scale;
}

// Packs the queries and output gradients of block `index`, and finds its log-sums and deltas.
static const OpenBlock *open_block(const Tiling *tiling, const AttentionBackward *op, int64_t index,
                                   const OpenBlocks *room, int64_t place) {
    OpenBlock *block = &room->items[place];
    *block = (OpenBlock){query_block(tiling, op->forward.starts, index),
                         .q = packed_at(room->q, place), .d_out = packed_at(room->d_out, place)};
    const QueryBlock *queries = &block->queries;
    const Tensor q = block_view(tiling, &op->forward.q, queries);
    const Tensor out = block_view(tiling, &op->forward.out, queries);
    const Tensor d_out = block_view(tiling, &op->d_out, queries);
    pack_block(tiling, &block->q, &q);
    pack_block(tiling, &block->d_out, &d_out);
    for (int64_t i = 0; i < queries->count; i++) {
        block->deltas[i] = delta_of(tiling, &d_out, &out, i);
        block->log_sums[i] =
            op->forward.log_sums[(queries->first_token + i) * tiling->shape->heads + queries->head];
    }
    return block;
}

typedef struct {
    Tiling tiling;
    PackedKeys keys;
    float *weights, *d_scores; // the tiles P and dS
    HeadSums dq, dk, dv;
} BackwardTask;

// With sums for so many keys.
static BackwardTask backward_task_take(Arena *arena, const AttentionShape *shape, int64_t keys) {
    BackwardTask task = {.tiling = tiling_take(arena, shape)};
    task.weights = ARENA_TAKE(arena, float, TILE_FLOATS);
    task.d_scores = ARENA_TAKE(arena, float, TILE_FLOATS);
    task.dq = head_sums_take(arena, BLOCK_QUERIES, shape->head_width);
    task.dk = head_sums_take(arena, keys, shape->head_width);
    task.dv = head_sums_take(arena, keys, shape->value_width);
    return task;
}

// Turns the dot products of a register of queries, with keys and with values, into P and dS.
ALWAYS_INLINE void recompute_column(bool plain, const BackwardTask *task, const OpenBlock *block,
                                    int64_t first_index, KeyRange keys, int64_t query) {
    const Scoring scoring =
        scoring_of(&task->tiling, &block->queries, query, &task->keys.k, &block->q);
    const Floats log_sums = load_lanes(FORMAT_FP32, block->log_sums, query);
    const Floats deltas = load_lanes(FORMAT_FP32, block->deltas, query);
    const Floats d_out_scales = load_lanes(FORMAT_FP32, block->d_out.scales, query);
    const float *value_scales = task->keys.v.scales;
    Floats *weights = (Floats *)(task->weights + first_index);
    Floats *d_scores = (Floats *)(task->d_scores + first_index);
    for (int64_t key = keys.first; key < keys.end; key++) {
        const Floats weight =
            exp_lanes(scores_of(plain, &scoring, &block->queries, key, *weights) - log_sums);
        if (plain) {
            *d_scores = weight * (*d_scores - deltas);
        } else {
            *d_scores = weight * fused(*d_scores * value_scales[key], d_out_scales, -deltas);
        }
        *weights = weight;
        weights += BLOCK_QUERIES / VECTOR_LANES;
        d_scores += BLOCK_QUERIES / VECTOR_LANES;
    }
}

typedef enum { FOR_QUERIES = 1, FOR_KEYS = 2, FOR_BOTH = FOR_QUERIES | FOR_KEYS } Gradient;

// A sweep either finds the two-pass variant's peaks, or adds to the sums.
typedef enum { SWEEP_MEASURE, SWEEP_ADD } Sweep;

static inline Sweep first_sweep(const Tiling *tiling) {
    return tiling->scaled && tiling->shape->passes == 2 ? SWEEP_MEASURE : SWEEP_ADD;
}

static void sweep_tile(const BackwardTask *task, Sweep sweep, Gradient wanted,
                       const OpenBlock *block, KeyRange tile) {
    const Tiling *tiling = &task->tiling;
    const Outline outline = outline_of(tiling, &block->queries, tile);
    dot_tile(tiling, task->weights, &outline, &task->keys.k, &block->q);
    dot_tile(tiling, task->d_scores, &outline, &task->keys.v, &block->d_out);
    EACH_BAND (band, outline.by_query, outline.query_bands) {
        EACH_REGISTER (query, band->first_query, band->queries) {
            SPECIALISED(recompute_column, has_plain_scores(tiling), task, block,
                        tile_index(&outline, band->keys.first, query), band->keys, query);
        }
    }
    if (wanted & FOR_QUERIES && sweep == SWEEP_MEASURE) {
        raise_query_peaks(task->dq.peaks, task->d_scores, &task->keys.k, outline.keys);
    } else if (wanted & FOR_QUERIES) {
        add_to_queries(tiling, &task->dq, task->d_scores, &outline, &task->keys.k);
    }
    if (wanted & FOR_KEYS && sweep == SWEEP_MEASURE) {
        follow_key_peaks(tiling, &task->dk, task->d_scores, &block->q, outline.keys);
        follow_key_peaks(tiling, &task->dv, task->weights, &block->d_out, outline.keys);
    } else if (wanted & FOR_KEYS) {
        add_to_keys(tiling, &task->dk, task->d_scores, &outline, &block->q);
        add_to_keys(tiling, &task->dv, task->weights, &outline, &block->d_out);
    }
}

// Finishes a block's dQ. If they are wanted, it adds to dK and dV on the way.
static void differentiate_block(const BackwardTask *task, const AttentionBackward *op,
                                Gradient wanted, const OpenBlock *block) {
    const Tiling *tiling = &task->tiling;
    clear_sums(&task->dq, BLOCK_QUERIES);
    for (Sweep sweep = first_sweep(tiling); sweep <= SWEEP_ADD; sweep++) {
        EACH_TILE (tile, &block->queries) {
            sweep_tile(task, sweep, sweep == SWEEP_ADD ? wanted : FOR_QUERIES, block, tile);
        }
    }
    store_query_sums(tiling, &task->dq, tiling->shape->scale, NULL,
                     block_view(tiling, &op->dq, &block->queries));
}

static void begin_keys(BackwardTask *task, KeyRange keys) {
    task->dk.first = task->dv.first = keys.first;
    clear_sums(&task->dk, keys.end - keys.first);
    clear_sums(&task->dv, keys.end - keys.first);
}

static void finish_keys(const BackwardTask *task, const AttentionBackward *op, int64_t kv_head,
                        KeyRange keys) {
    const Tiling *tiling = &task->tiling;
    const int64_t count = min_i64(keys.end, tiling->keys) - keys.first;
    store_key_sums(tiling, &task->dk, tiling->shape->scale, NULL,
                   tensor_rows(keys_view(tiling, &op->dk, kv_head), keys.first, count));
    store_key_sums(tiling, &task->dv, 1, NULL,
                   tensor_rows(keys_view(tiling, &op->dv, kv_head), keys.first, count));
}
