// The layers of the tscale model. E is the width, A = heads * 128, and F is the feed-forward width.
#include "gpt/internal.h"

#include "base/size.h"

enum { QKVG, COMBINE, EXPAND, CONTRACT };
enum { QUERY, KEY, VALUE, GATE, HEAD_ROLES }; // the quarters of QKVG's output

static const LinearName LINEARS[] = {
    [QKVG] = {"q", HEAD_ROLES},
    [COMBINE] = {"combine", 1},
    [EXPAND] = {"expand", 1},
    [CONTRACT] = {"contract", 1},
};

// What a layer keeps for its backward pass. Every tensor has a row for each token.
typedef struct {
    Tensor normed;          // E
    Tensor heads;           // 4A: q, k, v and the gate, normalised and turned
    float *head_inverses;   // 4 * heads
    Tensor attended;        // A
    float *log_sums;        // heads
    Tensor combined;        // 4A
    Tensor middle;          // E, fp32: the residual stream between the two blocks
    Tensor middle_normed;   // E
    Tensor hidden;          // F
    float *hidden_inverses; // F / 128
    Tensor activated;       // F
} Kept;

typedef struct {
    Tensor branch;      // E: a block's output, or the gradient of its input
    Tensor d_activated; // F
    Tensor d_hidden;    // F
    Tensor d_combined;  // 4A
    Tensor d_attended;  // A
    Tensor d_heads;     // 4A
} Shared;

// One layer in one pass.
typedef struct {
    const Pass *pass;
    int64_t index;
    const Kept *kept;
    const Shared *shared;
    const Linear *linears;
    bool narrow;
} Layer;

// The first sixth of the layers look only at the previous token. The rest alternate between a short
// window that favours recent tokens and the full one.
static AttentionShape attention_of(const ModelPlan *plan, int64_t layer) {
    const ModelShape *shape = &plan->shape;
    AttentionShape attention = {
        .heads = shape->heads,
        .kv_heads = shape->heads,
        .head_width = GROUP_WIDTH,
        .window = shape->window,
        .null_slot = true,
        .scale = 0.5F / sqrtf(GROUP_WIDTH),
        .format = plan->precision.attention,
        .passes = plan->precision.attention_passes,
    };
    if (shape->layers == 1) {
        attention.slope = 0.1F;
    } else if (layer < 2 * max_i64(1, shape->layers / 12)) {
        attention.window = 1;
    } else if (layer % 2 == 0) {
        attention.window = min_i64(64, shape->window);
        attention.slope = 0.5F;
    }
    return attention;
}

static void take_kept(const Pass *pass, Arena *arena, void *tensors) {
    const ModelShape *shape = &pass->model->plan.shape;
    const int64_t attention = shape->heads * GROUP_WIDTH;
    Kept *kept = tensors;
    kept->normed = take_state(pass, arena, shape->width);
    kept->heads = take_activations(pass, arena, HEAD_ROLES * attention);
    kept->head_inverses = ARENA_TAKE(arena, float, HEAD_ROLES * shape->heads * pass->tokens);
    kept->attended = take_activations(pass, arena, attention);
    kept->log_sums = ARENA_TAKE(arena, float, shape->heads * pass->tokens);
    kept->combined = take_state(pass, arena, COMBINE_WAYS * attention);
    kept->middle = tensor_take(arena, FORMAT_FP32, pass->tokens, shape->width);
    kept->middle_normed = take_state(pass, arena, shape->width);
    kept->hidden = take_activations(pass, arena, shape->ffn);
    kept->hidden_inverses = ARENA_TAKE(arena, float, shape->ffn / GROUP_WIDTH * pass->tokens);
    kept->activated = take_state(pass, arena, shape->ffn);
}

static void take_shared(const Pass *pass, Arena *arena, void *tensors) {
    const ModelShape *shape = &pass->model->plan.shape;
    const int64_t attention = shape->heads * GROUP_WIDTH;
    Shared *shared = tensors;
    shared->branch = take_activations(pass, arena, shape->width);
    if (pass->training) {
        shared->d_activated = take_activations(pass, arena, shape->ffn);
        shared->d_hidden = take_activations(pass, arena, shape->ffn);
        shared->d_combined = take_activations(pass, arena, COMBINE_WAYS * attention);
        shared->d_attended = take_activations(pass, arena, attention);
        shared->d_heads = take_activations(pass, arena, HEAD_ROLES * attention);
    }
}

static Layer layer_of(const Pass *pass, int64_t index) {
    return (Layer){
        .pass = pass,
        .index = index,
        .kept = (const Kept *)pass->kept + index,
        .shared = pass->shared,
        .linears = layer_linear(pass->model, index, 0),
        .narrow = pass->model->plan.precision.narrow,
    };
}

static Tensor role(Tensor heads, int which) {
    return tensor_cols(heads, which * heads.cols / HEAD_ROLES, heads.cols / HEAD_ROLES);
}

// Channel dropout is a gain that is not trained.
static Norm norm_of(const Layer *layer) {
    const float *mask = layer->pass->training ? layer->pass->model->channel_mask : NULL;
    return (Norm){GROUP_WIDTH, GROUP_EPSILON, mask, layer->narrow};
}

static HeadLayout head_layout(const Layer *layer) {
    const int64_t heads = layer->pass->model->plan.shape.heads;
    return (HeadLayout){
        .head_width = GROUP_WIDTH,
        .runs =
            {
                [QUERY] = {heads, .norm = true, .rope = true},
                [KEY] = {heads, .rope = true},
                [VALUE] = {heads, .norm = true},
                [GATE] = {heads, .norm = true},
            },
        .rope = layer->pass->model->rope,
        .length = layer->pass->length,
        .narrow = layer->narrow,
    };
}

static AttentionForward attention_op(const Layer *layer) {
    const Pass *pass = layer->pass;
    AttentionForward op = {
        .shape = attention_of(&pass->model->plan, layer->index),
        .q = role(layer->kept->heads, QUERY),
        .k = role(layer->kept->heads, KEY),
        .v = role(layer->kept->heads, VALUE),
        .starts = pass->model->batch.starts + pass->first_token,
        .out = layer->kept->attended,
        .log_sums = layer->kept->log_sums,
    };
    op.shape.sequences = pass->sequences;
    op.shape.length = pass->length;
    return op;
}

// Adds up the residual stream into `sum`, and multiplies its norm by one of the layer's matrices.
static Tensor enter_block(const Layer *layer, Residual residual, Tensor sum, Tensor normed,
                          int linear, Tensor out) {
    const Pass *pass = layer->pass;
    const NormForward norm = {norm_of(layer), residual.x, residual.addend, sum,
                              input_of(&layer->linears[linear], normed)};
    pass->ops->norm_forward(pass->backend, &norm);
    return apply_linear(pass, &layer->linears[linear], normed, out);
}

// The gradient of enter_block, added to the residual stream's.
static void leave_block(const Layer *layer, Tensor sum, Tensor normed, int linear, Tensor d_out) {
    const Pass *pass = layer->pass;
    const Tensor d_normed = differentiate_linear(pass, &layer->linears[linear], 0, normed, d_out,
                                                 layer->shared->branch);
    pass->ops->norm_backward(pass->backend, &(NormBackward){norm_of(layer), sum, d_normed,
                                                            pass->d_x, .accumulate = true});
}

static Residual forward(const Pass *pass, int64_t index, Residual residual, bool recomputing) {
    const Layer layer = layer_of(pass, index);
    const Kept *kept = layer.kept;
    const BackendOps *ops = pass->ops;
    const AttentionForward attention = attention_op(&layer);
    const Tensor input = pass->inputs[index];

    Tensor product = enter_block(&layer, residual, input, kept->normed, QKVG, kept->heads);
    ops->heads_forward(pass->backend, &(HeadsForward){head_layout(&layer), product, kept->heads,
                                                      kept->head_inverses});
    ops->attention_forward(pass->backend, &attention);
    ops->combine_forward(pass->backend,
                         &(CombineForward){role(kept->heads, GATE), kept->attended,
                                           input_of(&layer.linears[COMBINE], kept->combined),
                                           layer.narrow});
    product = apply_linear(pass, &layer.linears[COMBINE], kept->combined, layer.shared->branch);

    product = enter_block(&layer, (Residual){input, product}, kept->middle, kept->middle_normed,
                          EXPAND, kept->hidden);
    ops->activation_forward(
        pass->backend,
        &(ActivationForward){ACTIVATION_NORM_RELU, product, kept->hidden, kept->hidden_inverses,
                             input_of(&layer.linears[CONTRACT], kept->activated), layer.narrow});
    if (recomputing) {
        return (Residual){0};
    }
    product = apply_linear(pass, &layer.linears[CONTRACT], kept->activated, layer.shared->branch);
    return (Residual){kept->middle, product};
}

static void backward(const Pass *pass, int64_t index) {
    const Layer layer = layer_of(pass, index);
    const Kept *kept = layer.kept;
    const Shared *shared = layer.shared;
    const BackendOps *ops = pass->ops;
    const Tensor d_heads = shared->d_heads;

    Tensor product = differentiate_linear(pass, &layer.linears[CONTRACT], 0, kept->activated,
                                          pass->d_x, shared->d_activated);
    ops->activation_backward(pass->backend,
                             &(ActivationBackward){ACTIVATION_NORM_RELU, kept->hidden,
                                                   kept->hidden_inverses, product, shared->d_hidden,
                                                   layer.narrow});
    leave_block(&layer, kept->middle, kept->middle_normed, EXPAND, shared->d_hidden);

    product = differentiate_linear(pass, &layer.linears[COMBINE], 0, kept->combined, pass->d_x,
                                   shared->d_combined);
    ops->combine_backward(pass->backend, &(CombineBackward){role(kept->heads, GATE), kept->attended,
                                                            product, role(d_heads, GATE),
                                                            shared->d_attended, layer.narrow});
    ops->attention_backward(pass->backend,
                            &(AttentionBackward){attention_op(&layer), shared->d_attended,
                                                 role(d_heads, QUERY), role(d_heads, KEY),
                                                 role(d_heads, VALUE)});
    ops->heads_backward(pass->backend, &(HeadsBackward){head_layout(&layer), kept->heads,
                                                        kept->head_inverses, d_heads});
    leave_block(&layer, pass->inputs[index], kept->normed, QKVG, d_heads);
}

const Architecture tscale_architecture = {
    .linears = LINEARS,
    .linear_count = COUNT_OF(LINEARS),
    .rope_theta = 500000,
    .attention = attention_of,
    .kept_bytes = sizeof(Kept),
    .shared_bytes = sizeof(Shared),
    .take_kept = take_kept,
    .take_shared = take_shared,
    .forward = forward,
    .backward = backward,
};
