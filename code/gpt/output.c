// The output layer. It takes the tokens a chunk at a time, backward as well as forward, so that all
// the logits never exist at once.
#include "gpt/internal.h"

#include "base/size.h"

int64_t logit_chunk(const Model *model, int64_t tokens) {
    enum { GRANULE = 64 };
    const int64_t fitting =
        (int64_t)(model->backend->logit_bytes / sizeof(float)) / model->plan.shape.vocab;
    return min_i64(min_i64(tokens, model->backend->logit_tokens),
                   max_i64(fitting / GRANULE, 1) * GRANULE);
}

void output_take(const Pass *pass, Arena *arena, OutputTensors *tensors) {
    const ModelPlan *plan = &pass->model->plan;
    const int64_t chunk = logit_chunk(pass->model, pass->tokens);
    tensors->x = tensor_take(arena, FORMAT_FP32, pass->tokens, plan->shape.width);
    const Format input = input_format(&plan->precision.head, plan->precision.activations);
    tensors->normed = tensor_take(arena, input, pass->tokens, plan->shape.width);
    tensors->logits = tensor_take(arena, FORMAT_FP32, chunk, plan->shape.vocab);
    if (pass->training) {
        tensors->d_normed = take_activations(pass, arena, plan->shape.width);
        tensors->target_gradients = ARENA_TAKE(arena, float, chunk);
    }
}

// In training, what is returned is the logits' gradient, less the targets' entries.
Gradient output_logits(const Pass *pass, int64_t first, int64_t count) {
    const Model *model = pass->model;
    const Parameter *bias = parameters_find(&model->parameters, NO_LAYER, "head_bias");
    const Tensor normed = tensor_rows(pass->output.normed, first, count);
    const Tensor logits = tensor_rows(pass->output.logits, 0, count);
    const int64_t token = pass->first_token + first;
    const CrossEntropy op = {
        .product = apply_linear(pass, head_linear(model), normed, logits),
        .bias = bias != NULL ? model->weights + bias->offset : NULL,
        .targets = model->batch.targets + token,
        .weights = model->batch.weights + token,
        .scale = LOSS_SCALE,
        .losses = model->losses + token,
        .out = logits,
        .target_gradients = pass->training ? pass->output.target_gradients : NULL,
        .peaks = pass->training ? expect_gradient(pass, (Applied){head_linear(model), normed})
                                : (Peaks){0},
    };
    pass->ops->cross_entropy(pass->backend, &op);
    return (Gradient){logits, op.peaks};
}

// The matmuls take the gradient without the targets' entries. Each of those adds one row of the
// head to dX and one row of X to dW, in fp32.
static void differentiate_chunk(const Pass *pass, int64_t first, Gradient d_logits) {
    const Linear *head = head_linear(pass->model);
    const Tensor normed = tensor_rows(pass->output.normed, first, d_logits.tensor.rows);
    const Tensor d_normed = tensor_rows(pass->output.d_normed, first, d_logits.tensor.rows);
    const Gather to_inputs = {
        .table = head->weight->master,
        .ids = pass->model->batch.targets + pass->first_token + first,
        .factors = pass->output.target_gradients,
        .alpha = head->weight->alpha,
        .addend = differentiate_linear(pass, (Applied){head, normed}, first, d_logits, d_normed),
        .out = d_normed,
    };
    pass->ops->gather(pass->backend, &to_inputs);
    if (head->gradient.data != NULL) {
        const Scatter to_weight = {head->gradient, to_inputs.ids, to_inputs.factors,
                                   to_inputs.alpha, normed};
        pass->ops->scatter(pass->backend, &to_weight);
    }
}

void output_losses(const Pass *pass) {
    const int64_t chunk = pass->output.logits.rows;
    for (int64_t first = 0; first < pass->tokens; first += chunk) {
        const Gradient logits = output_logits(pass, first, min_i64(chunk, pass->tokens - first));
        if (pass->training) {
            differentiate_chunk(pass, first, logits);
        }
    }
}
