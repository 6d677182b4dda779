// Attention's backward pass. It recomputes each tile's probabilities from the stored log-sums.
//
// The two fp8 variants are the same code. Both keep running peaks; the two-pass one has raised them
// to their final values in a sweep of its own, so its sums are never rescaled.
#pragma once

#include "cpu/kernels/attention_previous.h"
#include "cpu/kernels/attention_tiles.h"

// A sum over queries for each key of a sequence: dK or dV.
typedef struct {
    float *sums;  // [keys][head width]
    float *peaks; // [keys]: in fp8, of each key's left operand
} KeySums;

typedef struct {
    Tiling tiling;
    PackedHead k, v, q, d_out;
    float *weights, *d_scores; // the tiles P and dS
    KeySums dk, dv;
    float *dq_sums;
    float *dq_peaks; // [query blocks][heads of the group][BLOCK_QUERIES]
    int64_t dq_peak_count;
    float log_sums[BLOCK_QUERIES], deltas[BLOCK_QUERIES];
} BackwardTask;

static KeySums key_sums_take(Arena *arena, const Tiling *tiling) {
    const int64_t keys = round_up(tiling->keys, MAX_WORD_TERMS);
    KeySums sums = {.sums = ARENA_TAKE(arena, float, keys *MAX_HEAD_WIDTH)};
    sums.peaks = ARENA_TAKE(arena, float, keys);
    return sums;
}

static BackwardTask backward_task_take(Arena *arena, const AttentionShape *shape) {
    BackwardTask task = {.tiling = tiling_take(arena, shape)};
    task.k = packed_head_take(arena, task.tiling.keys);
    task.v = packed_head_take(arena, task.tiling.keys);
    task.q = packed_head_take(arena, BLOCK_QUERIES);
    task.d_out = packed_head_take(arena, BLOCK_QUERIES);
    task.weights = ARENA_TAKE(arena, float, TILE_FLOATS);
    task.d_scores = ARENA_TAKE(arena, float, TILE_FLOATS);
    task.dk = key_sums_take(arena, &task.tiling);
    task.dv = key_sums_take(arena, &task.tiling);
    task.dq_sums = ARENA_TAKE(arena, float, (int64_t)MAX_HEAD_WIDTH *BLOCK_QUERIES);
    task.dq_peak_count = round_up(shape->length, BLOCK_QUERIES) * (shape->heads / shape->kv_heads);
    task.dq_peaks = ARENA_TAKE(arena, float, task.dq_peak_count);
    return task;
}

static size_t attention_backward_bytes(const AttentionShape *shape) {
    Arena tiled = {0};
    Arena elementwise = {0};
    backward_task_take(&tiled, shape);
    previous_gradients_take(&elementwise, shape);
    return size_max(tiled.used, elementwise.used);
}

// Packs a block's queries and output gradients, and finds its log-sums and deltas.
static void open_block(BackwardTask *task, const AttentionBackward *op, const QueryBlock *block,
                       int64_t head) {
    const Tiling *tiling = &task->tiling;
    const AttentionShape *shape = tiling->shape;
    const Tensor q = head_view(&op->forward.q, shape, head, block->first_token, block->count);
    const Tensor out = head_view(&op->forward.out, shape, head, block->first_token, block->count);
    const Tensor d_out = head_view(&op->d_out, shape, head, block->first_token, block->count);
    pack_queries(tiling, &task->q, &q);
    pack_queries(tiling, &task->d_out, &d_out);
    fill(task->log_sums, 0, BLOCK_QUERIES);
    fill(task->deltas, 0, BLOCK_QUERIES);
    for (int64_t i = 0; i < block->count; i++) {
        const float scale = round_head(tiling->codes, shape->format, &d_out, i);
        const float *values = read_row(tiling->codes + MAX_HEAD_WIDTH, &out, i);
        task->deltas[i] = dot(tiling->codes, values, out.cols) * scale;
        task->log_sums[i] = op->forward.log_sums[(block->first_token + i) * shape->heads + head];
    }
}

// Fills the tiles P and dS.
static void recompute_tile(const BackwardTask *task, const QueryBlock *block, KeyRange range) {
    float *restrict weights = task->weights;
    float *restrict d_scores = task->d_scores;
    const float *restrict d_out_scales = task->d_out.scales;
    score_tile(&task->tiling, weights, &task->k, range, &task->q, block);
    dot_tile(&task->tiling, d_scores, &task->v, range, &task->d_out);
    for (int64_t key = range.first; key < range.end; key++) {
        const float value_scale = task->v.scales[key];
#pragma omp simd
        for (int i = 0; i < BLOCK_QUERIES; i++) {
            weights[i] = fast_exp(weights[i] - task->log_sums[i]);
            d_scores[i] =
                weights[i] * (d_scores[i] * value_scale * d_out_scales[i] - task->deltas[i]);
        }
        weights += BLOCK_QUERIES;
        d_scores += BLOCK_QUERIES;
    }
}

// Folds the queries' scales into a tile, which it leaves in tiling->rounded, and raises each key's
// running peak.
static void follow_key_peaks(const Tiling *tiling, const KeySums *sums, const float *tile,
                             const PackedHead *queries, KeyRange range) {
    const int64_t width = tiling->shape->head_width;
    memcpy(tiling->rounded, tile, (size_t)(range.end - range.first) * BLOCK_QUERIES * sizeof *tile);
    for (int64_t key = range.first; key < range.end; key++) {
        float *row = tiling->rounded + (key - range.first) * BLOCK_QUERIES;
        multiply_by(row, queries->scales, BLOCK_QUERIES);
        const float factor = raise_running_peak(&sums->peaks[key], peak_of(row, BLOCK_QUERIES));
        if (factor != 1) {
            scale_into(sums->sums + key * width, sums->sums + key * width, factor, width);
        }
    }
}

static const float *round_tile_by_key(const Tiling *tiling, const KeySums *sums, const float *tile,
                                      const PackedHead *queries, KeyRange range) {
    follow_key_peaks(tiling, sums, tile, queries, range);
    for (int64_t key = range.first; key < range.end; key++) {
        float *row = tiling->rounded + (key - range.first) * BLOCK_QUERIES;
        const float to_code = scale_for_peak(FORMAT_E4M3, sums->peaks[key]).to_code;
        round_values(row, row, (Rounding){.format = FORMAT_E4M3, .factor = to_code}, BLOCK_QUERIES);
    }
    return tiling->rounded;
}

// A tile as a left operand: [keys][query words].
static const Word *pack_tile_by_key(const Tiling *tiling, const KeySums *sums, const float *tile,
                                    const PackedHead *queries, KeyRange range) {
    const int64_t count = range.end - range.first;
    if (is_native_bf16(tiling)) {
        narrow_products((HalfWord *)tiling->packed, tile, count * BLOCK_QUERIES);
        return tiling->packed;
    }
    const float *codes = tiling->scaled ? round_tile_by_key(tiling, sums, tile, queries, range)
                                        : round_unscaled_tile(tiling, tile, count);
    if (tiling->terms == 1) {
        return (const Word *)codes;
    }
    pack_along(tiling->packing, tiling->packed, codes, count * BLOCK_QUERIES, true);
    return tiling->packed;
}

// sums[key][channel] += tile[key][query] * queries[query][channel]
static void add_to_keys(const Tiling *tiling, const KeySums *sums, const float *tile,
                        const PackedHead *queries, KeyRange range) {
    const int64_t count = range.end - range.first;
    const PanelProduct product = {
        .left = pack_tile_by_key(tiling, sums, tile, queries, range),
        .left_stride = BLOCK_QUERIES / tiling->terms,
        .panel = queries->by_channel,
        .sums = (Word *)sums->sums + range.first * tiling->shape->head_width,
        .rows = count,
        .words = BLOCK_QUERIES / tiling->terms,
        .add = true,
    };
    multiply_rows(tiling, product, tiling->shape->head_width);
}

// The two-pass variant's first sweep over a block.
static void measure_block(const BackwardTask *task, const QueryBlock *block, float *dq_peaks) {
    for (int64_t first = block->keys.first; first < block->keys.end; first += TILE_KEYS) {
        const KeyRange range = tile_keys(block, first);
        recompute_tile(task, block, range);
        raise_query_peaks(dq_peaks, task->d_scores, &task->k, range);
        follow_key_peaks(&task->tiling, &task->dk, task->d_scores, &task->q, range);
        follow_key_peaks(&task->tiling, &task->dv, task->weights, &task->d_out, range);
    }
}

static void differentiate_block(const BackwardTask *task, const QueryBlock *block,
                                const float *dq_peaks, const Tensor *dq_view) {
    const Tiling *tiling = &task->tiling;
    QuerySums dq = {.sums = task->dq_sums};
    memcpy(dq.peaks, dq_peaks, sizeof dq.peaks);
    fill(dq.sums, 0, tiling->shape->head_width * BLOCK_QUERIES);
    for (int64_t first = block->keys.first; first < block->keys.end; first += TILE_KEYS) {
        const KeyRange range = tile_keys(block, first);
        recompute_tile(task, block, range);
        add_to_queries(tiling, &dq, task->d_scores, &task->k, range);
        add_to_keys(tiling, &task->dk, task->d_scores, &task->q, range);
        add_to_keys(tiling, &task->dv, task->weights, &task->d_out, range);
    }
    float factors[BLOCK_QUERIES];
    fill(factors, tiling->shape->scale, BLOCK_QUERIES);
    store_query_sums(tiling, &dq, factors, dq_view);
}

// Takes every block of every query head that reads one key-value head.
static void sweep(BackwardTask *task, const AttentionBackward *op, int64_t sequence,
                  int64_t kv_head, bool measuring) {
    const AttentionShape *shape = task->tiling.shape;
    const int64_t group = shape->heads / shape->kv_heads;
    float *dq_peaks = task->dq_peaks;
    for (int64_t first = 0; first < shape->length; first += BLOCK_QUERIES) {
        const QueryBlock block = query_block(&task->tiling, op->forward.starts, sequence, first);
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
            open_block(task, op, &block, head);
            if (measuring) {
                measure_block(task, &block, dq_peaks);
            } else {
                const Tensor dq = head_view(&op->dq, shape, head, block.first_token, block.count);
                differentiate_block(task, &block, dq_peaks, &dq);
            }
            dq_peaks += BLOCK_QUERIES;
        }
    }
}

static void clear_key_sums(const Tiling *tiling, const KeySums *sums) {
    const int64_t keys = round_up(tiling->keys, tiling->terms);
    fill(sums->sums, 0, keys * tiling->shape->head_width);
    fill(sums->peaks, 0, keys);
}

static void store_key_sums(const Tiling *tiling, const KeySums *sums, float factor,
                           const Tensor *view) {
    for (int64_t key = 0; key < view->rows; key++) {
        const float scale = scale_for_peak(tiling->shape->format, sums->peaks[key]).to_value;
        scale_into(tiling->codes, sums->sums + key * view->cols, factor * scale, view->cols);
        store_row(view, key, tiling->codes);
    }
}

static void differentiate_head(BackwardTask *task, const AttentionBackward *op, int64_t sequence,
                               int64_t kv_head) {
    const Tiling *tiling = &task->tiling;
    const AttentionShape *shape = tiling->shape;
    const int64_t first_row = sequence * tiling->keys;
    const Tensor k = head_view(&op->forward.k, shape, kv_head, first_row, tiling->keys);
    const Tensor v = head_view(&op->forward.v, shape, kv_head, first_row, tiling->keys);
    pack_keys(tiling, &task->k, &k, true);
    pack_keys(tiling, &task->v, &v, false);
    clear_key_sums(tiling, &task->dk);
    clear_key_sums(tiling, &task->dv);
    fill(task->dq_peaks, 0, task->dq_peak_count);

    if (tiling->scaled && shape->passes == 2) {
        sweep(task, op, sequence, kv_head, true);
    }
    sweep(task, op, sequence, kv_head, false);

    const Tensor dk = head_view(&op->dk, shape, kv_head, first_row, tiling->keys);
    const Tensor dv = head_view(&op->dv, shape, kv_head, first_row, tiling->keys);
    store_key_sums(tiling, &task->dk, shape->scale, &dk);
    store_key_sums(tiling, &task->dv, 1, &dv);
}

static void attention_backward(Backend *backend, const AttentionBackward *op) {
    const Cpu *cpu = as_cpu(backend);
    const AttentionShape *shape = &op->forward.shape;
    if (attention_is_elementwise(shape)) {
        previous_backward(cpu, op);
        return;
    }
    PARALLEL_FOR (cpu, index, shape->sequences * shape->kv_heads, 1) {
        Arena arena = worker_arena(cpu);
        BackwardTask task = backward_task_take(&arena, shape);
        differentiate_head(&task, op, index / shape->kv_heads, index % shape->kv_heads);
        arena_reset(&arena);
    }
}
