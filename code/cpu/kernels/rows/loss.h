// Softmax cross-entropy and its gradient.
#pragma once

#include "cpu/kernels/vector/convert.h"

static void cross_entropy_row(const Worker *worker, const void *context, int64_t token) {
    const CrossEntropy *op = context;
    const int64_t vocabulary = op->out.cols;
    const int32_t target = op->targets[token];
    float *restrict logits = row_buffer(worker, 0);
    float *restrict exponentials = row_buffer(worker, 1);
    load_row(logits, &op->product, token);
    if (op->bias != NULL) {
        add_scaled(logits, op->bias, 1, vocabulary);
    }
    const float largest = largest_of(logits, vocabulary);
    for (int64_t i = 0; i < vocabulary; i++) {
        exponentials[i] = fast_exp(logits[i] - largest);
    }
    // Summed apart from the target, the others give 1 - p without cancellation.
    const float own = exponentials[target];
    exponentials[target] = 0;
    const float others = dot(exponentials, NULL, vocabulary);
    op->losses[token] = logf(own + others) + (largest - logits[target]);

    if (op->target_gradients == NULL) {
        store_row(&op->out, token, logits);
        return;
    }
    const float factor = op->scale * op->weights[token] / (own + others);
    scale_into(tensor_row_data(&op->out, token), exponentials, factor, vocabulary);
    op->target_gradients[token] = -factor * others;
}

static void cross_entropy(Backend *backend, const CrossEntropy *op) {
    run_rows(as_cpu(backend), cross_entropy_row, op, op->out.rows, op->out.cols);
}
