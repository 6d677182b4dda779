// A feed-forward block.
#include "gpt/blocks/blocks.h"
#include "gpt/pass.h"

// The hidden values are the stage's `opened`.
typedef struct {
    float *inverses; // [T, groups], if they are normalised
    Tensor d_hidden;
} Tensors;

static ActivationKind activation_of(const Stage *stage) {
    return *(const ActivationKind *)stage->block->options;
}

static void take(Stage *stage, Arena *kept, Arena *passing) {
    const Pass *pass = stage->pass;
    const int64_t hidden = stage->linears[0].stack->rows;
    const int64_t width = stage->linears[1].stack->first->cols;
    Tensors *tensors = stage->tensors;
    stage->opened = take_activations(pass, kept, hidden);
    tensors->inverses = activation_of(stage) == ACTIVATION_NORM_RELU
                            ? ARENA_TAKE(kept, float, hidden / GROUP_WIDTH * pass->tokens)
                            : NULL;
    stage->closing = take_state(pass, kept, width);
    if (pass->training) {
        stage->d_closing = take_activations(pass, passing, width);
        tensors->d_hidden = take_activations(pass, passing, hidden);
    }
}

static void forward(const Stage *stage, Tensor product, Tensor closing) {
    const ActivationForward op = {
        .kind = activation_of(stage),
        .product = product,
        .hidden = stage->opened,
        .inverses = ((const Tensors *)stage->tensors)->inverses,
        .out = closing,
        .narrow = is_narrow(stage),
    };
    stage->pass->ops->activation_forward(stage->pass->backend, &op);
}

static Gradient backward(const Stage *stage, Tensor product) {
    const Tensors *tensors = stage->tensors;
    const ActivationBackward op = {
        .kind = activation_of(stage),
        .hidden = stage->opened,
        .inverses = tensors->inverses,
        .product = product,
        .gradient = tensors->d_hidden,
        .narrow = is_narrow(stage),
        .peaks = expect_gradient(stage->pass, opening_of(stage)),
    };
    stage->pass->ops->activation_backward(stage->pass->backend, &op);
    return (Gradient){op.gradient, op.peaks};
}

static const BlockKind KIND = {
    .tensor_bytes = sizeof(Tensors), .take = take, .forward = forward, .backward = backward};

void add_mlp(Structure *model, NormKind norm, ActivationKind activation, int64_t width) {
    structure_add_block(model, &KIND, norm, ROLE_MLP_GAIN, &activation, sizeof activation);
    if (activation == ACTIVATION_SWIGLU || activation == ACTIVATION_GEGLU) {
        structure_add_stack(model, (Role[]){ROLE_MLP_GATE, ROLE_MLP_UP}, (int64_t[]){width, width},
                            2, model->shape.width);
    } else {
        structure_add_matmul(model, ROLE_MLP_UP, width, model->shape.width);
    }
    structure_add_matmul(model, ROLE_MLP_DOWN, model->shape.width, width);
}
