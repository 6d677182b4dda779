// The forward and backward passes of any architecture, a micro-batch at a time.
#include "gpt/internal.h"

#include "base/size.h"

Tensor take_activations(const Pass *pass, Arena *arena, int64_t cols) {
    return tensor_take(arena, pass->model->plan.precision.activations, pass->tokens, cols);
}

Tensor take_state(const Pass *pass, Arena *arena, int64_t cols) {
    const Precision *precision = &pass->model->plan.precision;
    return tensor_take(arena, input_format(&precision->linear, precision->activations),
                       pass->tokens, cols);
}

Tensor input_of(const Linear *linear, Tensor x) {
    x.tally = linear->weight->recipe.rotated ? NULL : linear->tallies;
    return x;
}

// A layer's norm that has no gain of its own takes channel dropout's mask as one.
static Norm norm_before(const Pass *pass, const Linear *linear) {
    const Model *model = pass->model;
    const bool masked = pass->training && linear != head_linear(model);
    const float *mask = masked ? model->channel_mask : NULL;
    return (Norm){
        .group = model->family->group_norms ? GROUP_WIDTH : model->plan.shape.width,
        .epsilon = (float)model->plan.shape.norm_epsilon,
        .gain = linear->gain != NULL ? model->weights + linear->gain->offset : mask,
        .narrow = model->plan.precision.narrow,
        .bias = linear->bias != NULL ? model->weights + linear->bias->offset : NULL,
    };
}

void apply_norm(const Pass *pass, const Linear *linear, Residual residual, Tensor sum,
                Tensor normed) {
    const NormForward op = {norm_before(pass, linear), residual.x, residual.addend, sum,
                            input_of(linear, normed)};
    (linear->bias != NULL ? pass->ops->layer_norm_forward : pass->ops->norm_forward)(pass->backend,
                                                                                     &op);
}

static float *gradient_if_any(const Model *model, const Parameter *parameter) {
    return parameter != NULL ? parameter_gradient(model, parameter).data : NULL;
}

Peaks expect_gradient(const Pass *pass, Applied matmul) {
    const bool wanted = pass->ops->expect_gradient != NULL && matmul.linear != NULL &&
                        matmul.linear->gradient.data != NULL;
    return wanted ? pass->ops->expect_gradient(pass->backend, matmul.linear->weight, &matmul.x)
                  : (Peaks){0};
}

Peaks differentiate_norm(const Pass *pass, const Linear *linear, Tensor sum, Tensor d_normed,
                         Applied next) {
    const NormBackward op = {
        .norm = norm_before(pass, linear),
        .x = sum,
        .product = d_normed,
        .dx = pass->d_x,
        .accumulate = linear != head_linear(pass->model),
        .d_gain = gradient_if_any(pass->model, linear->gain),
        .d_bias = gradient_if_any(pass->model, linear->bias),
        .peaks = linear->bias == NULL ? expect_gradient(pass, next) : (Peaks){0},
    };
    (linear->bias != NULL ? pass->ops->layer_norm_backward
                          : pass->ops->norm_backward)(pass->backend, &op);
    return op.peaks;
}

Tensor apply_linear(const Pass *pass, const Linear *linear, Tensor x, Tensor y) {
    const ForwardWatcher *watcher = &pass->model->forward_watcher;
    if (watcher->before_matmul != NULL) {
        watcher->before_matmul(watcher->context, linear, x);
    }
    const LinearForward op = {linear->weight, x, y, linear->tallies};
    return pass->ops->linear_forward(pass->backend, &op);
}

Tensor differentiate_linear(const Pass *pass, Applied matmul, int64_t first_row, Gradient dy,
                            Tensor dx) {
    const Linear *linear = matmul.linear;
    const Model *model = pass->model;
    const int64_t first_token = pass->first_token + first_row;
    const LinearBackward op = {
        .weight = linear->weight,
        .x = matmul.x,
        .dy = dy.tensor,
        .peaks = dy.peaks,
        .dx = dx,
        .dw = linear->gradient,
        .accumulate = first_token > 0,
        .dither = {model->step, (uint32_t)(linear - model->linears),
                   model->first_token + first_token},
        .tally = linear->tallies != NULL ? linear->tallies + 1 : NULL,
    };
    return pass->ops->linear_backward(pass->backend, &op);
}

Tensor open_block(const Pass *pass, const Linear *linear, Residual residual, Tensor sum,
                  Tensor normed, Tensor out) {
    apply_norm(pass, linear, residual, sum, normed);
    return apply_linear(pass, linear, normed, out);
}

Peaks open_block_backward(const Pass *pass, Applied matmul, Tensor sum, Gradient d_out,
                          Tensor d_normed, Applied next) {
    return differentiate_norm(pass, matmul.linear, sum,
                              differentiate_linear(pass, matmul, 0, d_out, d_normed), next);
}

// Layers share whatever the backward pass will not need, or will compute again.
static void take_layers(Pass *pass, Arena *arena) {
    const ModelPlan *plan = &pass->model->plan;
    const LayerKind *kind = pass->model->family->layers;
    for (int64_t layer = 0; layer < plan->shape.layers; layer++) {
        char *kept = pass->kept + (size_t)layer * kind->kept_bytes;
        pass->inputs[layer] = layer == 0 || pass->training
                                  ? tensor_take(arena, FORMAT_FP32, pass->tokens, plan->shape.width)
                                  : pass->inputs[0];
        if (layer == 0 || (pass->training && !plan->recompute)) {
            kind->take_kept(pass, arena, kept);
        } else {
            memcpy(kept, pass->kept, kind->kept_bytes);
        }
    }
    kind->take_shared(pass, arena, pass->shared);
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
    // A GPU may run this pass after the next is carved, so a sanitizer's guards would be misplaced.
    if (model->backend->traits.is_asynchronous) {
        arena_reset(&(Arena){arena->base, arena->used});
    }
    return pass;
}

void pass_forward(const Pass *pass) {
    const Model *model = pass->model;
    const Gather embed = {
        .table = parameter_tensor(model->parameters.embedding, model->weights),
        .ids = model->batch.tokens + pass->first_token,
        .alpha = 1,
        .out = pass->inputs[0],
    };
    pass->ops->gather(pass->backend, &embed);
    Residual residual = {.x = embed.out};
    for (int64_t layer = 0; layer < model->plan.shape.layers; layer++) {
        if (model->forward_watcher.before_layer != NULL) {
            model->forward_watcher.before_layer(model->forward_watcher.context, layer, &residual);
        }
        residual = model->family->layers->forward(pass, layer, residual, false);
    }
    apply_norm(pass, head_linear(model), residual, pass->output.x, pass->output.normed);
}

// Parameters are listed from the embedding up, so the backward pass can stop at the first trained
// one.
static int64_t lowest_trained_layer(const Model *model) {
    const ParameterList *list = &model->parameters;
    for (const Parameter *item = list->items; item < list->items + list->count; item++) {
        if (item->trained && (item == list->embedding || item->layer != NO_LAYER)) {
            return max_i64(item->layer, 0);
        }
    }
    return model->plan.shape.layers;
}

// In a batch's last pass, the gradients of `layer` and of all that comes after it are finished.
static void announce_finished(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    const bool last_pass =
        pass->first_token + pass->tokens == model->batch.sequences * model->batch.length;
    if (model->watcher.finished == NULL || !last_pass) {
        return;
    }
    const Parameter *first = model->parameters.items + model->parameters.count;
    while (first - 1 != model->parameters.embedding &&
           (first[-1].layer == NO_LAYER || first[-1].layer >= layer)) {
        first--;
    }
    model->watcher.finished(model->watcher.context, first->offset);
}

static void pass_backward(const Pass *pass) {
    const Model *model = pass->model;
    const int64_t last = model->plan.shape.layers - 1;
    const int64_t lowest = lowest_trained_layer(model);
    const LayerKind *layers = model->family->layers;
    Peaks peaks = differentiate_norm(pass, head_linear(model), pass->output.x,
                                     pass->output.d_normed, layers->closing(pass, last));
    announce_finished(pass, last + 1);
    for (int64_t layer = last; layer >= lowest; layer--) {
        if (model->plan.recompute && layer < last) {
            layers->forward(pass, layer, (Residual){.x = pass->inputs[layer]}, true);
        }
        // A layer that will be recomputed has no X yet, against which its dY could be balanced.
        const bool has_below = layer > lowest && !model->plan.recompute;
        peaks = layers->backward(pass, layer, peaks,
                                 has_below ? layers->closing(pass, layer - 1) : (Applied){0});
        announce_finished(pass, layer);
    }
    const Scatter embed = {
        .table = parameter_gradient(model, model->parameters.embedding),
        .ids = model->batch.tokens + pass->first_token,
        .alpha = 1,
        .rows = pass->d_x,
    };
    if (embed.table.data != NULL) {
        pass->ops->scatter(pass->backend, &embed);
    }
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

// A matmul's gradient is overwritten by the batch's first tokens. The others are only added to.
void model_backward(Model *model) {
    const ParameterList *list = &model->parameters;
    for (const Parameter *item = list->items; item < list->items + list->count; item++) {
        if (item->trained && (item->is_vector || (item == list->embedding && item != list->head))) {
            model->backend->ops->zero(model->backend, model->gradients + item->offset,
                                      (size_t)(item->rows * item->cols) * sizeof(float));
        }
    }
    run_micro_batches(model, true);
    if (model->watcher.finished != NULL) {
        model->watcher.finished(model->watcher.context, 0);
    }
}

void model_watch_gradients(Model *model, GradientWatcher watcher) {
    model->watcher = watcher;
}
