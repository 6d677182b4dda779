// Attention's forward pass, with a running softmax.
#pragma once

#include "cpu/kernels/attention_previous.h"
#include "cpu/kernels/attention_single.h"
#include "cpu/kernels/attention_tiles.h"

typedef struct {
    Tiling tiling;
    PackedHead k, v, q;
    float *tile;
    float *out_sums;
} ForwardTask;

// For each query of a block, over the keys so far: the largest score, and the sum of
// exp(score - largest).
typedef struct {
    float largest[BLOCK_QUERIES], total[BLOCK_QUERIES];
} Softmax;

static ForwardTask forward_task_take(Arena *arena, const AttentionShape *shape) {
    ForwardTask task = {.tiling = tiling_take(arena, shape)};
    task.k = packed_head_take(arena, task.tiling.keys);
    task.v = packed_head_take(arena, task.tiling.keys);
    task.q = packed_head_take(arena, BLOCK_QUERIES);
    task.tile = ARENA_TAKE(arena, float, TILE_FLOATS);
    task.out_sums = ARENA_TAKE(arena, float, (int64_t)MAX_HEAD_WIDTH *BLOCK_QUERIES);
    return task;
}

static size_t attention_forward_bytes(const AttentionShape *shape) {
    Arena tiled = {0};
    Arena single = {0};
    forward_task_take(&tiled, shape);
    single_task_take(&single, shape);
    return size_max(tiled.used, single.used);
}

// Turns a tile's scores into exponentials, and gives the factors by which earlier ones shrink.
static void advance_softmax(Softmax *restrict softmax, float *restrict tile, int64_t keys,
                            float *restrict shrink) {
    float largest[BLOCK_QUERIES];
    memcpy(largest, softmax->largest, sizeof largest);
    for (const float *row = tile; row < tile + keys * BLOCK_QUERIES; row += BLOCK_QUERIES) {
#pragma omp simd
        for (int i = 0; i < BLOCK_QUERIES; i++) {
            largest[i] = row[i] > largest[i] ? row[i] : largest[i];
        }
    }
    for (int i = 0; i < BLOCK_QUERIES; i++) {
        shrink[i] = fast_exp(softmax->largest[i] - largest[i]);
        softmax->total[i] *= shrink[i];
        softmax->largest[i] = largest[i];
    }
    for (float *row = tile; row < tile + keys * BLOCK_QUERIES; row += BLOCK_QUERIES) {
#pragma omp simd
        for (int i = 0; i < BLOCK_QUERIES; i++) {
            row[i] = fast_exp(row[i] - largest[i]);
            softmax->total[i] += row[i];
        }
    }
}

static void attend_block(ForwardTask *task, const AttentionForward *op, const QueryBlock *block,
                         int64_t head) {
    const Tiling *tiling = &task->tiling;
    const AttentionShape *shape = &op->shape;
    const Tensor q = head_view(&op->q, shape, head, block->first_token, block->count);
    pack_queries(tiling, &task->q, &q);

    Softmax softmax;
    fill(softmax.largest, shape->null_slot ? 0 : -format_traits(FORMAT_FP32).largest,
         BLOCK_QUERIES);
    fill(softmax.total, shape->null_slot ? 1 : 0, BLOCK_QUERIES);
    QuerySums out = {.sums = task->out_sums};
    fill(out.sums, 0, shape->head_width * BLOCK_QUERIES);

    float factors[BLOCK_QUERIES];
    for (int64_t first = block->keys.first; first < block->keys.end; first += TILE_KEYS) {
        const KeyRange range = tile_keys(block, first);
        score_tile(tiling, task->tile, &task->k, range, &task->q, block);
        advance_softmax(&softmax, task->tile, range.end - range.first, factors);
        if (tiling->scaled) {
            multiply_by(out.peaks, factors, BLOCK_QUERIES); // the sums are in units of the peaks
        } else if (first > block->keys.first) {
            rescale_query_sums(tiling, &out, factors);
        }
        add_to_queries(tiling, &out, task->tile, &task->v, range);
    }

    for (int64_t i = 0; i < block->count; i++) {
        factors[i] = 1 / softmax.total[i];
        op->log_sums[(block->first_token + i) * shape->heads + head] =
            softmax.largest[i] + logf(softmax.total[i]);
    }
    const Tensor view = head_view(&op->out, shape, head, block->first_token, block->count);
    store_query_sums(tiling, &out, factors, &view);
}

static void attend_head(ForwardTask *task, const AttentionForward *op, int64_t sequence,
                        int64_t kv_head) {
    const Tiling *tiling = &task->tiling;
    const AttentionShape *shape = &op->shape;
    const Tensor k = head_view(&op->k, shape, kv_head, sequence * tiling->keys, tiling->keys);
    const Tensor v = head_view(&op->v, shape, kv_head, sequence * tiling->keys, tiling->keys);
    pack_keys(tiling, &task->k, &k, false);
    pack_keys(tiling, &task->v, &v, true);
    const int64_t group = shape->heads / shape->kv_heads;
    for (int64_t first = 0; first < shape->length; first += BLOCK_QUERIES) {
        const QueryBlock block = query_block(tiling, op->starts, sequence, first);
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
            attend_block(task, op, &block, head);
        }
    }
}

static void attention_forward(Backend *backend, const AttentionForward *op) {
    const Cpu *cpu = as_cpu(backend);
    const AttentionShape *shape = &op->shape;
    if (attention_is_elementwise(shape)) {
        previous_forward(cpu, op);
        return;
    }
    PARALLEL_FOR (cpu, index, shape->sequences * shape->kv_heads, 1) {
        Arena arena = worker_arena(cpu);
        if (shape->length == 1 && !format_is_scaled(shape->format)) {
            const SingleTask task = single_task_take(&arena, shape);
            attend_single(&task, op, index / shape->kv_heads, index % shape->kv_heads);
        } else {
            ForwardTask task = forward_task_take(&arena, shape);
            attend_head(&task, op, index / shape->kv_heads, index % shape->kv_heads);
        }
        arena_reset(&arena);
    }
}
