// Attention for one query a sequence, as in generation. Packing the keys would cost more than it
// saves, so each is read once, for all the heads of its group. Not for fp8.
#pragma once

#include "cpu/kernels/attention/heads.h"

typedef struct {
    float *vectors; // [group][head width]: the queries, and later the outputs
    float *weights; // [group][keys]: the scores, and later their exponentials
    float *totals;  // [group]
    float *row;     // a key or a value
} SingleTask;

static SingleTask single_task_take(Arena *arena, const AttentionShape *shape) {
    const int64_t group = shape->heads / shape->kv_heads;
    SingleTask task = {.row = ARENA_TAKE(arena, float, MAX_HEAD_WIDTH)};
    task.vectors = ARENA_TAKE(arena, float, MAX_HEAD_WIDTH *group);
    task.weights = ARENA_TAKE(arena, float, (shape->past + 1) * group);
    task.totals = ARENA_TAKE(arena, float, group);
    return task;
}

// Turns scores into exponentials, rounded to the format. Returns the log of the denominator.
static float single_softmax(const AttentionShape *shape, float *weights, int64_t keys,
                            float *total) {
    const float largest = fmaxf(largest_of(weights, keys), shape->null_slot ? 0 : -INFINITY);
    for (int64_t key = 0; key < keys; key++) {
        weights[key] = fast_exp(weights[key] - largest);
    }
    *total = dot(weights, NULL, keys) + (shape->null_slot ? fast_exp(-largest) : 0);
    round_values(weights, weights, (Rounding){.format = shape->format, .factor = 1}, keys);
    return largest + logf(*total);
}

// Leaves each head's weights of the keys in `range`.
static void weigh_keys(const SingleTask *task, const AttentionForward *op, int64_t sequence,
                       int64_t kv_head, KeyRange range) {
    const AttentionShape *shape = &op->shape;
    const int64_t width = shape->head_width;
    const int64_t group = shape->heads / shape->kv_heads;
    const int64_t keys = range.end - range.first;
    const Tensor k =
        head_view(&op->k, width, kv_head, sequence * (shape->past + 1) + range.first, keys);
    for (int64_t i = 0; i < group; i++) {
        const Tensor q = head_view(&op->q, width, kv_head * group + i, sequence, 1);
        round_head(task->vectors + i * width, shape->format, &q, 0);
    }
    for (int64_t key = 0; key < keys; key++) {
        const float penalty =
            shape->slope * (float)M_LN2 * (float)(shape->past - range.first - key);
        round_head(task->row, shape->format, &k, key);
        for (int64_t i = 0; i < group; i++) {
            task->weights[i * keys + key] =
                shape->scale * dot(task->vectors + i * width, task->row, width) - penalty;
        }
    }
    for (int64_t i = 0; i < group; i++) {
        op->log_sums[sequence * shape->heads + kv_head * group + i] =
            single_softmax(shape, task->weights + i * keys, keys, &task->totals[i]);
    }
}

// A task is one key-value head of one sequence.
static void attend_single(const Worker *worker, const void *context, int64_t index) {
    const AttentionForward *op = context;
    const AttentionShape *shape = &op->shape;
    const int64_t sequence = index / shape->kv_heads;
    const int64_t kv_head = index % shape->kv_heads;
    const int64_t width = shape->value_width;
    const int64_t group = shape->heads / shape->kv_heads;
    const KeyRange range = attention_visible(shape, shape->past, op->starts[sequence]);
    const int64_t keys = range.end - range.first;
    const Tensor v =
        head_view(&op->v, width, kv_head, sequence * (shape->past + 1) + range.first, keys);
    Arena arena = worker_arena(worker);
    const SingleTask task = single_task_take(&arena, shape);
    weigh_keys(&task, op, sequence, kv_head, range);
    fill(task.vectors, 0, group * width);
    for (int64_t key = 0; key < keys; key++) {
        round_head(task.row, shape->format, &v, key);
        for (int64_t i = 0; i < group; i++) {
            add_scaled(task.vectors + i * width, task.row, task.weights[i * keys + key], width);
        }
    }
    for (int64_t i = 0; i < group; i++) {
        const Tensor out = head_view(&op->out, width, kv_head * group + i, sequence, 1);
        scale_into(task.row, task.vectors + i * width, 1 / task.totals[i], width);
        store_row(&out, 0, task.row);
    }
    arena_reset(&arena);
}
