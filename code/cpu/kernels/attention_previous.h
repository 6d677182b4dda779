// Attention with a window of one: each query weighs the previous token against the null slot.
#pragma once

#include "cpu/kernels/convert.h"

// The row of k and v that a token sees, or -1 for none.
static int64_t previous_key(const AttentionForward *op, int64_t token) {
    const AttentionShape *shape = &op->shape;
    const int64_t position = shape->past + token % shape->length;
    const KeyRange range = attention_visible(shape, position, op->starts[token]);
    const int64_t first_row = token / shape->length * (shape->past + shape->length);
    return range.first < range.end ? first_row + range.first : -1;
}

// Where the key-value head of a query head starts in a row of k or v.
static inline int64_t kv_offset(const AttentionShape *shape, int64_t head) {
    return head / (shape->heads / shape->kv_heads) * shape->head_width;
}

static inline float previous_score(const AttentionShape *shape, const float *q, const float *k,
                                   int64_t head) {
    const float product =
        dot(q + head * shape->head_width, k + kv_offset(shape, head), shape->head_width);
    return shape->scale * product - shape->slope * (float)M_LN2;
}

static void previous_forward_row(const Cpu *cpu, const AttentionForward *op, int64_t token) {
    const AttentionShape *shape = &op->shape;
    const int64_t key = previous_key(op, token);
    float *log_sums = op->log_sums + token * shape->heads;
    float *out = row_buffer(cpu, 3);
    if (key < 0) {
        fill(out, 0, op->out.cols);
        fill(log_sums, 0, shape->heads);
    } else {
        const float *q = read_row(row_buffer(cpu, 0), &op->q, token);
        const float *k = read_row(row_buffer(cpu, 1), &op->k, key);
        const float *v = read_row(row_buffer(cpu, 2), &op->v, key);
        for (int64_t head = 0; head < shape->heads; head++) {
            const float score = previous_score(shape, q, k, head);
            log_sums[head] = relu(score) + log1pf(fast_exp(-fabsf(score)));
            scale_into(out + head * shape->head_width, v + kv_offset(shape, head), sigmoid(score),
                       shape->head_width);
        }
    }
    store_row(&op->out, token, out);
}

static void previous_forward(const Cpu *cpu, const AttentionForward *op) {
    PARALLEL_FOR (cpu, token, op->q.rows, ROWS_PER_TASK) {
        previous_forward_row(cpu, op, token);
    }
}

// Rows of gradients on their way out.
typedef struct {
    float *dq, *dk, *dv;
} PreviousGradients;

static PreviousGradients previous_gradients_take(Arena *arena, const AttentionShape *shape) {
    PreviousGradients rows;
    rows.dq = ARENA_TAKE(arena, float, shape->heads * shape->head_width);
    rows.dk = ARENA_TAKE(arena, float, shape->kv_heads * shape->head_width);
    rows.dv = ARENA_TAKE(arena, float, shape->kv_heads * shape->head_width);
    return rows;
}

// Writes a token's dq, and the dk and dv of the token before it, which no other query sees. The
// first token of a sequence writes those of the last, which none sees.
static void previous_backward_row(const Cpu *cpu, const AttentionBackward *op,
                                  const PreviousGradients *rows, int64_t token) {
    const AttentionForward *forward = &op->forward;
    const AttentionShape *shape = &forward->shape;
    const int64_t width = shape->head_width;
    const int64_t key = token % shape->length > 0 ? token - 1 : token + shape->length - 1;
    fill(rows->dq, 0, op->dq.cols);
    fill(rows->dk, 0, op->dk.cols);
    fill(rows->dv, 0, op->dv.cols);
    if (previous_key(forward, token) >= 0) {
        const float *q = read_row(row_buffer(cpu, 0), &forward->q, token);
        const float *k = read_row(row_buffer(cpu, 1), &forward->k, key);
        const float *v = read_row(row_buffer(cpu, 2), &forward->v, key);
        const float *d_out = read_row(row_buffer(cpu, 3), &op->d_out, token);
        for (int64_t head = 0; head < shape->heads; head++) {
            const int64_t own = head * width;
            const int64_t shared = kv_offset(shape, head);
            const float score = previous_score(shape, q, k, head);
            const float weight = sigmoid(score);
            const float d_product =
                shape->scale * weight * sigmoid(-score) * dot(d_out + own, v + shared, width);
            scale_into(rows->dq + own, k + shared, d_product, width);
            add_scaled(rows->dk + shared, q + own, d_product, width);
            add_scaled(rows->dv + shared, d_out + own, weight, width);
        }
    }
    store_row(&op->dq, token, rows->dq);
    store_row(&op->dk, key, rows->dk);
    store_row(&op->dv, key, rows->dv);
}

static void previous_backward(const Cpu *cpu, const AttentionBackward *op) {
    Deal tokens = DEAL(cpu, op->dq.rows, ROWS_PER_TASK);
    PARALLEL_DEAL(tokens) {
        Arena arena = worker_arena(cpu);
        const PreviousGradients rows = previous_gradients_take(&arena, &op->forward.shape);
        FOR_DEALT (tokens, token) {
            previous_backward_row(cpu, op, &rows, token);
        }
        arena_reset(&arena);
    }
}
