// A gated recurrent layer, forward and backward. Only the product with the state goes step by step;
// the other matmuls take all tokens at once.
#include "gpt/internal.h"

// What a layer keeps for its backward pass. Everything has a row for each token.
typedef struct {
    Tensor normed;
    Tensor hidden;    // the inputs of the recurrence, then its gates
    Tensor activated; // the silu of those inputs
    Tensor sums;      // from which the states can be had again
    Tensor gated;
} Kept;

typedef struct {
    Tensor branch; // the layer's output, or the gradient of its input
    Tensor d_sums, d_hidden, previous;
} Shared;

static Tensor take_recurrent(const Pass *pass, Arena *arena) {
    const ModelPlan *plan = &pass->model->plan;
    return tensor_take(arena, plan->precision.recurrence.state, pass->tokens, plan->shape.inner);
}

static void take_kept(const Pass *pass, Arena *arena, void *tensors) {
    const ModelShape *shape = &pass->model->plan.shape;
    Kept *kept = tensors;
    kept->normed = take_state(pass, arena, shape->width);
    kept->hidden = take_activations(pass, arena, 2 * shape->inner);
    kept->activated = take_state(pass, arena, shape->inner);
    kept->sums = take_recurrent(pass, arena);
    kept->gated = take_state(pass, arena, shape->inner);
}

static void take_shared(const Pass *pass, Arena *arena, void *tensors) {
    const ModelShape *shape = &pass->model->plan.shape;
    Shared *shared = tensors;
    shared->branch = take_activations(pass, arena, shape->width);
    if (pass->training) {
        shared->d_sums = take_recurrent(pass, arena);
        shared->d_hidden = take_activations(pass, arena, 2 * shape->inner);
        shared->previous = take_recurrent(pass, arena);
    }
}

static Tensor inputs_in(Tensor hidden) {
    return tensor_cols(hidden, 0, hidden.cols / 2);
}

static Tensor gates_in(Tensor hidden) {
    return tensor_cols(hidden, hidden.cols / 2, hidden.cols / 2);
}

// The bias follows the recurrent matrix in the list of parameters.
static const Parameter *bias_of(const Linear *linears) {
    return linears[RECURRENT_STATE].first + 1;
}

static RecurrenceForward recurrence_op(const Pass *pass, int64_t layer) {
    const Model *model = pass->model;
    const ModelShape *shape = &model->plan.shape;
    const Linear *linears = layer_linear(model, layer, 0);
    const Kept *kept = (const Kept *)pass->kept + layer;
    return (RecurrenceForward){
        .shape = {pass->sequences, pass->length, shape->inner, shape->squash},
        .weight = linears[RECURRENT_STATE].weight,
        .bias = model->weights + bias_of(linears)->offset,
        .starts = model->batch.starts + pass->first_token,
        .carried = model->states != NULL ? model->states + layer * shape->inner : NULL,
        .gate = gates_in(kept->hidden),
        .sums = kept->sums,
        .out = input_of(&linears[RECURRENT_OUT], kept->gated),
    };
}

static Residual forward(const Pass *pass, int64_t layer, Residual residual, bool recomputing) {
    const Linear *linears = layer_linear(pass->model, layer, 0);
    const Kept *kept = (const Kept *)pass->kept + layer;
    const Shared *shared = pass->shared;
    const Tensor input = pass->inputs[layer];
    const SiluForward silu = {
        .product =
            open_block(pass, &linears[RECURRENT_IN], residual, input, kept->normed, kept->hidden),
        .hidden = kept->hidden,
        .out = input_of(&linears[RECURRENT_DRIVE], kept->activated),
        .narrow = pass->model->plan.precision.narrow,
    };
    pass->ops->silu_forward(pass->backend, &silu);

    RecurrenceForward recurrence = recurrence_op(pass, layer);
    recurrence.product = apply_linear(pass, &linears[RECURRENT_DRIVE], kept->activated, kept->sums);
    pass->ops->recurrence_forward(pass->backend, &recurrence);
    if (recomputing) {
        return (Residual){0};
    }
    return (Residual){input,
                      apply_linear(pass, &linears[RECURRENT_OUT], kept->gated, shared->branch)};
}

static Applied closing(const Pass *pass, int64_t layer) {
    return (Applied){layer_linear(pass->model, layer, RECURRENT_OUT),
                     ((const Kept *)pass->kept)[layer].gated};
}

static Peaks backward(const Pass *pass, int64_t layer, Peaks peaks, Applied below) {
    const Linear *linears = layer_linear(pass->model, layer, 0);
    const Linear *state = &linears[RECURRENT_STATE];
    const Kept *kept = (const Kept *)pass->kept + layer;
    const Shared *shared = pass->shared;
    const RecurrenceBackward recurrence = {
        .forward = recurrence_op(pass, layer),
        .product = differentiate_linear(pass, closing(pass, layer), 0, (Gradient){pass->d_x, peaks},
                                        shared->d_sums),
        .d_sums = shared->d_sums,
        .d_gate = gates_in(shared->d_hidden),
        .previous = input_of(state, shared->previous),
        .d_bias = parameter_gradient(pass->model, bias_of(linears)).data,
    };
    pass->ops->recurrence_backward(pass->backend, &recurrence);
    const Gradient d_sums = {.tensor = shared->d_sums};
    if (state->gradient.data != NULL) {
        differentiate_linear(pass, (Applied){state, shared->previous}, 0, d_sums, (Tensor){0});
    }

    const SiluBackward silu = {
        .x = inputs_in(kept->hidden),
        .product = differentiate_linear(pass, (Applied){&linears[RECURRENT_DRIVE], kept->activated},
                                        0, d_sums, inputs_in(shared->d_hidden)),
        .dx = inputs_in(shared->d_hidden),
        .narrow = pass->model->plan.precision.narrow,
    };
    pass->ops->silu_backward(pass->backend, &silu);
    return open_block_backward(pass, (Applied){&linears[RECURRENT_IN], kept->normed},
                               pass->inputs[layer], (Gradient){.tensor = shared->d_hidden},
                               shared->branch, below);
}

static void describe_work(const ModelPlan *plan, Workload *workload) {
    workload->recurrence = (RecurrenceShape){pass_sequences(plan), plan->length, plan->shape.inner,
                                             plan->shape.squash};
}

static int64_t state_floats(const Model *model) {
    return model->plan.shape.layers * model->plan.shape.inner;
}

static void take_lasting(Model *model, Arena *arena) {
    model->states = model->plan.context > 0 ? ARENA_TAKE(arena, float, state_floats(model)) : NULL;
}

static Status seek(Model *model, int64_t first, int64_t count) {
    (void)count;
    if (first == 0 && model->states != NULL) {
        model->backend->ops->zero(model->backend, model->states,
                                  (size_t)state_floats(model) * sizeof(float));
    }
    return STATUS_OK;
}

Status model_read_states(Model *model, float *states) {
    return model->backend->ops->download(model->backend, states, model->states,
                                         (size_t)state_floats(model) * sizeof *states);
}

const LayerKind recurrent_layers = {
    .kept_bytes = sizeof(Kept),
    .shared_bytes = sizeof(Shared),
    .take_kept = take_kept,
    .take_shared = take_shared,
    .take_lasting = take_lasting,
    .describe_work = describe_work,
    .seek = seek,
    .forward = forward,
    .closing = closing,
    .backward = backward,
};
