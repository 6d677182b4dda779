// A decoder's layer, forward and backward: attention, then a feed-forward block. Each block starts
// with a norm and a matmul, and ends with a matmul whose product joins the residual stream.
#include "gpt/internal.h"

#include "base/size.h"

enum { QUERY, KEY, VALUE, GATE }; // the runs of heads in a row

// What a layer keeps for its backward pass. Everything has a row for each token.
typedef struct {
    Tensor normed;
    Tensor heads; // queries, keys and values, normalised and turned; then any gates
    float *head_inverses;
    Tensor attended;
    float *log_sums;
    Tensor mixed;  // `attended`, gated if there are gates, as the next matmul takes it; or absent
    Tensor middle; // fp32: the residual stream between the two blocks
    Tensor middle_normed;
    Tensor hidden;
    float *hidden_inverses;
    Tensor activated;
} Kept;

typedef struct {
    Tensor branch, d_branch; // a block's output, and in the same memory the gradient of its input
    Tensor mixed;            // if it is not kept
    Tensor d_activated, d_hidden, d_mixed, d_attended, d_heads;
} Shared;

// One layer in one pass.
typedef struct {
    const Pass *pass;
    int64_t index;
    const Family *family;
    const Linear *linears;
    const Kept *kept;
    const Shared *shared;
    bool narrow;
} Layer;

// The shape [out, in] of one of a layer's matrices.
static const Tensor *matrix(const Pass *pass, int linear) {
    return &layer_linear(pass->model, 0, linear)->weight->master;
}

// One value for each token and each group of a matmul's outputs, if they are normalised.
static float *take_inverses(const Pass *pass, Arena *arena, int linear) {
    const int64_t count = matrix(pass, linear)->rows / GROUP_WIDTH * pass->tokens;
    return pass->model->family->gated ? ARENA_TAKE(arena, float, count) : NULL;
}

// On a CPU, making `mixed` again takes little longer than fetching it from memory would.
static bool keeps_mixed(const Pass *pass) {
    return pass->backend->traits.has_fast_memory;
}

static Tensor take_mixed(const Pass *pass, Arena *arena) {
    return take_state(pass, arena, matrix(pass, DECODER_MIX)->cols);
}

static void take_kept(const Pass *pass, Arena *arena, void *tensors) {
    const ModelShape *shape = &pass->model->plan.shape;
    Kept *kept = tensors;
    kept->normed = take_state(pass, arena, shape->width);
    kept->heads = take_activations(pass, arena, matrix(pass, DECODER_HEADS)->rows);
    kept->head_inverses = take_inverses(pass, arena, DECODER_HEADS);
    kept->attended = take_activations(pass, arena, shape->heads * shape->head_width);
    kept->log_sums = ARENA_TAKE(arena, float, pass->tokens * shape->heads);
    kept->mixed = keeps_mixed(pass) ? take_mixed(pass, arena) : (Tensor){0};
    kept->middle = tensor_take(arena, FORMAT_FP32, pass->tokens, shape->width);
    kept->middle_normed = take_state(pass, arena, shape->width);
    kept->hidden = take_activations(pass, arena, matrix(pass, DECODER_EXPAND)->rows);
    kept->hidden_inverses = take_inverses(pass, arena, DECODER_EXPAND);
    kept->activated = take_state(pass, arena, shape->ffn);
}

// Two tensors that are never in use together, in the same memory.
static void take_either(const Pass *pass, Arena *arena, Tensor *one, int64_t one_cols,
                        Tensor *other, int64_t other_cols) {
    *one = *other = take_activations(pass, arena, max_i64(one_cols, other_cols));
    one->cols = one->stride = one_cols;
    other->cols = other->stride = other_cols;
}

// Some blocks add outliers to the residual stream that later ones take away again. Rounded to 16
// bits, they would leave a remainder as large as the stream's other values.
static Format branch_format(const Model *model) {
    return model->family->grows_outliers ? FORMAT_FP32 : model->plan.precision.activations;
}

static void take_shared(const Pass *pass, Arena *arena, void *tensors) {
    const ModelShape *shape = &pass->model->plan.shape;
    Shared *shared = tensors;
    shared->branch = tensor_take(arena, branch_format(pass->model), pass->tokens, shape->width);
    shared->d_branch = shared->branch;
    shared->d_branch.format = pass->model->plan.precision.activations;
    shared->mixed = keeps_mixed(pass) ? (Tensor){0} : take_mixed(pass, arena);
    if (pass->training) {
        take_either(pass, arena, &shared->d_activated, shape->ffn, &shared->d_mixed,
                    matrix(pass, DECODER_MIX)->cols);
        take_either(pass, arena, &shared->d_hidden, matrix(pass, DECODER_EXPAND)->rows,
                    &shared->d_heads, matrix(pass, DECODER_HEADS)->rows);
        shared->d_attended = take_activations(pass, arena, shape->heads * shape->head_width);
    }
}

static Layer layer_of(const Pass *pass, int64_t index) {
    return (Layer){
        .pass = pass,
        .index = index,
        .family = pass->model->family,
        .linears = layer_linear(pass->model, index, 0),
        .kept = (const Kept *)pass->kept + index,
        .shared = pass->shared,
        .narrow = pass->model->plan.precision.narrow,
    };
}

static HeadLayout head_layout(const Layer *layer) {
    const ModelShape *shape = &layer->pass->model->plan.shape;
    const bool gated = layer->family->gated;
    HeadLayout layout = {
        .head_width = shape->head_width,
        .rope = layer->pass->model->rope,
        .length = layer->pass->length,
        .narrow = layer->narrow,
    };
    layout.runs[QUERY] = (HeadRun){shape->heads, .norm = gated, .rope = true};
    layout.runs[KEY] = (HeadRun){shape->kv_heads, .rope = true};
    layout.runs[VALUE] = (HeadRun){shape->kv_heads, .norm = gated};
    layout.runs[GATE] = (HeadRun){.heads = gated ? shape->heads : 0};
    return layout;
}

// The columns of one run of heads.
static Tensor run_of(const Layer *layer, Tensor heads, int run) {
    const HeadLayout layout = head_layout(layer);
    int64_t first = 0;
    for (int before = 0; before < run; before++) {
        first += layout.runs[before].heads;
    }
    return tensor_cols(heads, first * layout.head_width,
                       layout.runs[run].heads * layout.head_width);
}

static AttentionForward attention_op(const Layer *layer) {
    const Pass *pass = layer->pass;
    AttentionForward op = {
        .shape = attention_shape(&pass->model->plan, layer->index),
        .q = run_of(layer, layer->kept->heads, QUERY),
        .k = run_of(layer, layer->kept->heads, KEY),
        .v = run_of(layer, layer->kept->heads, VALUE),
        .starts = pass->model->batch.starts + pass->first_token,
        .out = layer->kept->attended,
        .log_sums = layer->kept->log_sums,
    };
    op.shape.sequences = pass->sequences;
    op.shape.length = pass->length;
    return op;
}

static Tensor mixed_of(const Layer *layer) {
    return keeps_mixed(layer->pass) ? layer->kept->mixed : layer->shared->mixed;
}

static void make_mixed(const Layer *layer, Tensor mixed) {
    const Pass *pass = layer->pass;
    const Kept *kept = layer->kept;
    if (layer->family->gated) {
        const CombineForward gate = {run_of(layer, kept->heads, GATE), kept->attended, mixed,
                                     layer->narrow};
        pass->ops->combine_forward(pass->backend, &gate);
    } else {
        pass->ops->copy(pass->backend, &kept->attended, &mixed);
    }
}

static Residual attend(const Layer *layer, Residual residual) {
    const Pass *pass = layer->pass;
    const Kept *kept = layer->kept;
    const Linear *mix = &layer->linears[DECODER_MIX];
    const Tensor input = pass->inputs[layer->index];
    const Tensor product = open_block(pass, &layer->linears[DECODER_HEADS], residual, input,
                                      kept->normed, kept->heads);

    const HeadsForward heads = {head_layout(layer), product, kept->heads, kept->head_inverses};
    pass->ops->heads_forward(pass->backend, &heads);

    AttentionForward attention = attention_op(layer);
    if (pass->model->plan.context > 0) {
        cache_attend(pass, layer->index, &attention);
    }
    pass->ops->attention_forward(pass->backend, &attention);

    make_mixed(layer, input_of(mix, mixed_of(layer)));
    return (Residual){input, apply_linear(pass, mix, mixed_of(layer), layer->shared->branch)};
}

static Applied mixing(const Layer *layer) {
    return (Applied){&layer->linears[DECODER_MIX], mixed_of(layer)};
}

static Peaks attend_backward(const Layer *layer, Peaks peaks, Applied below) {
    const Pass *pass = layer->pass;
    const Kept *kept = layer->kept;
    const Shared *shared = layer->shared;
    if (!keeps_mixed(pass)) {
        make_mixed(layer, shared->mixed);
    }
    const bool gated = layer->family->gated;
    const Tensor d_mixed =
        differentiate_linear(pass, mixing(layer), 0, (Gradient){pass->d_x, peaks},
                             gated ? shared->d_mixed : shared->d_attended);
    if (gated) {
        const CombineBackward gate = {
            .gate = run_of(layer, kept->heads, GATE),
            .attended = kept->attended,
            .product = d_mixed,
            .d_gate = run_of(layer, shared->d_heads, GATE),
            .d_attended = shared->d_attended,
            .narrow = layer->narrow,
        };
        pass->ops->combine_backward(pass->backend, &gate);
    } else if (d_mixed.data != shared->d_attended.data) {
        pass->ops->copy(pass->backend, &d_mixed, &shared->d_attended);
    }

    const AttentionBackward attention = {
        .forward = attention_op(layer),
        .d_out = shared->d_attended,
        .dq = run_of(layer, shared->d_heads, QUERY),
        .dk = run_of(layer, shared->d_heads, KEY),
        .dv = run_of(layer, shared->d_heads, VALUE),
    };
    pass->ops->attention_backward(pass->backend, &attention);

    const Applied opening = {&layer->linears[DECODER_HEADS], kept->normed};
    const HeadsBackward heads = {head_layout(layer), kept->heads, kept->head_inverses,
                                 shared->d_heads, expect_gradient(pass, opening)};
    pass->ops->heads_backward(pass->backend, &heads);

    return open_block_backward(pass, opening, pass->inputs[layer->index],
                               (Gradient){heads.gradient, heads.peaks}, shared->d_branch, below);
}

// All of the feed-forward block but its last matmul.
static void activate(const Layer *layer, Residual residual) {
    const Kept *kept = layer->kept;
    const ActivationForward activation = {
        .kind = layer->family->activation,
        .product = open_block(layer->pass, &layer->linears[DECODER_EXPAND], residual, kept->middle,
                              kept->middle_normed, kept->hidden),
        .hidden = kept->hidden,
        .inverses = kept->hidden_inverses,
        .out = input_of(&layer->linears[DECODER_CONTRACT], kept->activated),
        .narrow = layer->narrow,
    };
    layer->pass->ops->activation_forward(layer->pass->backend, &activation);
}

static Applied closing(const Pass *pass, int64_t index) {
    const Layer layer = layer_of(pass, index);
    return (Applied){&layer.linears[DECODER_CONTRACT], layer.kept->activated};
}

static Peaks feed_backward(const Layer *layer, Peaks peaks) {
    const Pass *pass = layer->pass;
    const Kept *kept = layer->kept;
    const Tensor d_activated =
        differentiate_linear(pass, closing(pass, layer->index), 0, (Gradient){pass->d_x, peaks},
                             layer->shared->d_activated);
    const Applied opening = {&layer->linears[DECODER_EXPAND], kept->middle_normed};
    const ActivationBackward activation = {
        .kind = layer->family->activation,
        .hidden = kept->hidden,
        .inverses = kept->hidden_inverses,
        .product = d_activated,
        .gradient = layer->shared->d_hidden,
        .narrow = layer->narrow,
        .peaks = expect_gradient(pass, opening),
    };
    pass->ops->activation_backward(pass->backend, &activation);
    return open_block_backward(
        pass, opening, kept->middle, (Gradient){activation.gradient, activation.peaks},
        layer->shared->d_branch, keeps_mixed(pass) ? mixing(layer) : (Applied){0});
}

static Residual forward(const Pass *pass, int64_t index, Residual residual, bool recomputing) {
    const Layer layer = layer_of(pass, index);
    activate(&layer, attend(&layer, residual));
    if (recomputing) {
        return (Residual){0};
    }
    const Linear *contract = &layer.linears[DECODER_CONTRACT];
    return (Residual){layer.kept->middle,
                      apply_linear(pass, contract, layer.kept->activated, layer.shared->branch)};
}

static Peaks backward(const Pass *pass, int64_t index, Peaks peaks, Applied below) {
    const Layer layer = layer_of(pass, index);
    return attend_backward(&layer, feed_backward(&layer, peaks), below);
}

const LayerKind decoder_layers = {
    .kept_bytes = sizeof(Kept),
    .shared_bytes = sizeof(Shared),
    .take_kept = take_kept,
    .take_shared = take_shared,
    .take_lasting = cache_take,
    .describe_work = cache_describe_work,
    .seek = cache_seek,
    .forward = forward,
    .closing = closing,
    .backward = backward,
};
