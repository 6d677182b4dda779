// The forward and backward passes of any architecture, a micro-batch at a time.
#include "gpt/internal.h"

#include "base/size.h"

Tensor take_activations(const Pass *pass, Arena *arena, int64_t cols) {
    return tensor_take(arena, pass->model->plan.precision.activations, pass->tokens, cols);
}

Tensor take_state(const Pass *pass, Arena *arena, int64_t cols) {
    return tensor_take(arena, pass->model->plan.precision.linear.state, pass->tokens, cols);
}

Tensor input_of(const Linear *linear, Tensor x) {
    x.tally = linear->tallies;
    return x;
}

Tensor apply_linear(const Pass *pass, const Linear *linear, Tensor x, Tensor y) {
    return pass->ops->linear_forward(pass->backend, &(LinearForward){linear->weight, x, y});
}

Tensor differentiate_linear(const Pass *pass, const Linear *linear, int64_t first_row, Tensor x,
                            Tensor dy, Tensor dx) {
    const Model *model = pass->model;
    const int64_t first_token = pass->first_token + first_row;
    const LinearBackward op = {
        .weight = linear->weight,
        .x = x,
        .dy = dy,
        .dx = dx,
        .dw = linear->gradient,
        .accumulate = first_token > 0,
        .dither = {model->step, (uint32_t)(linear - model->linears),
                   model->first_token + first_token},
        .tally = linear->tallies != NULL ? linear->tallies + 1 : NULL,
    };
    return pass->ops->linear_backward(pass->backend, &op);
}

// Layers share whatever the backward pass will not need, or will compute again.
static void take_layers(Pass *pass, Arena *arena) {
    const ModelPlan *plan = &pass->model->plan;
    const Architecture *architecture = pass->model->architecture;
    for (int64_t layer = 0; layer < plan->shape.layers; layer++) {
        char *kept = pass->kept + (size_t)layer * architecture->kept_bytes;
        pass->inputs[layer] = layer == 0 || pass->training
                                  ? tensor_take(arena, FORMAT_FP32, pass->tokens, plan->shape.width)
                                  : pass->inputs[0];
        if (layer == 0 || (pass->training && !plan->recompute)) {
            architecture->take_kept(pass, arena, kept);
        } else {
            memcpy(kept, pass->kept, architecture->kept_bytes);
        }
    }
    architecture->take_shared(pass, arena, pass->shared);
}

const Pass *pass_begin(Model *model, int64_t first_sequence, int64_t sequences, int64_t length,
                       bool training) {
    Pass *pass = &model->pass;
    pass->model = model;
    pass->backend = model->backend;
    pass->ops = model->backend->ops;
    pass->sequences = sequences;
    pass->length = length;
    pass->tokens = sequences * length;
    pass->first_token = first_sequence * length;
    pass->training = training;

    Arena *arena = &model->activations;
    arena_reset(arena);
    take_layers(pass, arena);
    output_take(pass, arena, &pass->output);
    if (training) {
        pass->d_x = tensor_take(arena, FORMAT_FP32, pass->tokens, model->plan.shape.width);
    }
    return pass;
}

static Tensor embedding(const Model *model, float *flat) {
    return parameter_tensor(parameters_find(&model->parameters, NO_LAYER, "embed"), flat);
}

void pass_forward(const Pass *pass) {
    const Model *model = pass->model;
    const Gather embed = {
        .table = embedding(model, model->weights),
        .ids = model->batch.tokens + pass->first_token,
        .alpha = 1,
        .out = pass->inputs[0],
    };
    pass->ops->gather(pass->backend, &embed);
    Residual residual = {.x = embed.out};
    for (int64_t layer = 0; layer < model->plan.shape.layers; layer++) {
        residual = model->architecture->forward(pass, layer, residual, false);
    }
    output_norm(pass, residual);
}

static void pass_backward(const Pass *pass) {
    const Model *model = pass->model;
    const int64_t last = model->plan.shape.layers - 1;
    output_backward(pass);
    for (int64_t layer = last; layer >= 0; layer--) {
        if (model->plan.recompute && layer < last) {
            model->architecture->forward(pass, layer, (Residual){.x = pass->inputs[layer]}, true);
        }
        model->architecture->backward(pass, layer);
    }
    const Scatter embed = {
        .table = embedding(model, model->gradients),
        .ids = model->batch.tokens + pass->first_token,
        .alpha = 1,
        .rows = pass->d_x,
    };
    pass->ops->scatter(pass->backend, &embed);
}

static void run_micro_batches(Model *model, bool training) {
    const Batch *batch = &model->batch;
    for (int64_t first = 0; first < batch->sequences; first += model->plan.micro_batch) {
        const int64_t sequences = min_i64(model->plan.micro_batch, batch->sequences - first);
        const Pass *pass = pass_begin(model, first, sequences, batch->length, training);
        pass_forward(pass);
        output_losses(pass);
        if (training) {
            pass_backward(pass);
        }
    }
}

void model_forward(Model *model) {
    run_micro_batches(model, false);
}

// A matmul's gradient is overwritten by the batch's first tokens; the embedding's is only added to.
void model_backward(Model *model) {
    const Tensor table = embedding(model, model->gradients);
    model->backend->ops->zero(model->backend, table.data,
                              (size_t)(table.rows * table.cols) * sizeof(float));
    run_micro_batches(model, true);
}
