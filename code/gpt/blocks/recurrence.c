// A gated recurrence. Only the product with the state goes step by step; the other matmuls take all
// tokens at once.
#include "gpt/blocks/blocks.h"
#include "gpt/pass.h"

// Its matmuls make its inputs and gates, drive the state, feed it back, and read it.
enum { IN, DRIVE, STATE, OUT };

// The stage's `opened` has the inputs of the recurrence, and then its gates. Its `d_closing`
// becomes the gradient of the sums.
typedef struct {
    Tensor activated; // the silu of those inputs
    Tensor sums;      // from which the states can be had again
    Tensor d_opened, previous;
} Tensors;

// Without sequences or a length.
static RecurrenceShape shape_of(const Block *block) {
    return *(const RecurrenceShape *)block->options;
}

static void take(Stage *stage, Arena *kept, Arena *passing) {
    const Pass *pass = stage->pass;
    const int64_t width = shape_of(stage->block).width;
    const Format format = pass->plan->precision.recurrence.state;
    Tensors *tensors = stage->tensors;
    stage->opened = take_activations(pass, kept, 2 * width);
    tensors->activated = take_state(pass, kept, width);
    tensors->sums = tensor_take(kept, format, pass->tokens, width);
    stage->closing = take_state(pass, kept, width);
    if (pass->training) {
        stage->d_closing = tensor_take(passing, format, pass->tokens, width);
        tensors->d_opened = take_activations(pass, passing, 2 * width);
        tensors->previous = tensor_take(passing, format, pass->tokens, width);
    }
}

static Tensor inputs_in(Tensor opened) {
    return tensor_cols(opened, 0, opened.cols / 2);
}

static Tensor gates_in(Tensor opened) {
    return tensor_cols(opened, opened.cols / 2, opened.cols / 2);
}

// add_recurrence puts it after the recurrent matrix.
static const Parameter *bias_of(const Stage *stage) {
    return stage->linears[STATE].stack->first + 1;
}

static RecurrenceForward recurrence_of(const Stage *stage, Tensor closing) {
    const Pass *pass = stage->pass;
    RecurrenceForward op = {
        .shape = shape_of(stage->block),
        .weight = stage->linears[STATE].weight,
        .bias = values_of(pass, bias_of(stage)),
        .starts = pass->executor->batch.starts + pass->first_token,
        .carried = stage->cache != NULL ? stage->cache->tensors[0].data : NULL,
        .gate = gates_in(stage->opened),
        .sums = ((const Tensors *)stage->tensors)->sums,
        .out = closing,
    };
    op.shape.sequences = pass->sequences;
    op.shape.length = pass->length;
    return op;
}

static void forward(const Stage *stage, Tensor product, Tensor closing) {
    const Pass *pass = stage->pass;
    const Tensors *tensors = stage->tensors;
    const Applied drive = {&stage->linears[DRIVE], tensors->activated};
    const SiluForward silu = {product, stage->opened, input_of(drive.linear, drive.x),
                              is_narrow(stage)};
    pass->ops->silu_forward(pass->backend, &silu);

    RecurrenceForward recurrence = recurrence_of(stage, closing);
    if (stage->cache != NULL && stage->cache->filled == 0) {
        pass->ops->zero(pass->backend, recurrence.carried,
                        (size_t)tensor_bytes(stage->cache->tensors[0]));
        stage->cache->filled = 1;
    }
    recurrence.product = apply_linear(pass, drive, tensors->sums);
    pass->ops->recurrence_forward(pass->backend, &recurrence);
}

static Gradient backward(const Stage *stage, Tensor product) {
    const Pass *pass = stage->pass;
    const Tensors *tensors = stage->tensors;
    const Applied feedback = {&stage->linears[STATE], tensors->previous};
    const Gradient d_sums = {.tensor = stage->d_closing};
    const RecurrenceBackward recurrence = {
        .forward = recurrence_of(stage, stage->closing),
        .product = product,
        .d_sums = d_sums.tensor,
        .d_gate = gates_in(tensors->d_opened),
        .previous = input_of(feedback.linear, feedback.x),
        .d_bias = gradient_of(pass, bias_of(stage)),
    };
    pass->ops->recurrence_backward(pass->backend, &recurrence);
    if (feedback.linear->gradient.data != NULL) {
        differentiate_linear(pass, feedback, 0, d_sums, (Tensor){0});
    }

    const Applied drive = {&stage->linears[DRIVE], tensors->activated};
    const SiluBackward silu = {
        .x = inputs_in(stage->opened),
        .product = differentiate_linear(pass, drive, 0, d_sums, inputs_in(tensors->d_opened)),
        .dx = inputs_in(tensors->d_opened),
        .narrow = is_narrow(stage),
    };
    pass->ops->silu_backward(pass->backend, &silu);
    return (Gradient){.tensor = tensors->d_opened};
}

static void describe_work(const Block *block, const ModelPlan *plan, Workload *workload) {
    workload->recurrence = shape_of(block);
    workload->recurrence.sequences = pass_sequences(plan);
    workload->recurrence.length = plan->length;
}

static void take_cache(const Block *block, const ModelPlan *plan, Arena *arena, BlockCache *cache) {
    (void)plan;
    cache->tensors[0] = tensor_take(arena, FORMAT_FP32, 1, shape_of(block).width);
}

static const BlockKind KIND = {
    .tensor_bytes = sizeof(Tensors),
    .take = take,
    .forward = forward,
    .backward = backward,
    .describe_work = describe_work,
    .take_cache = take_cache,
};

void add_recurrence(Structure *model, NormKind norm, Squash squash, int64_t width) {
    const RecurrenceShape shape = {.width = width, .squash = squash};
    structure_add_block(model, &KIND, norm, ROLE_MIXER_GAIN, &shape, sizeof shape);
    structure_add_matmul(model, ROLE_RECURRENT_IN, 2 * width, model->shape.width);
    structure_add_matmul(model, ROLE_RECURRENT_DRIVE, width, width);
    structure_add_matmul(model, ROLE_RECURRENT_STATE, width, width);
    structure_add_vector(model, ROLE_RECURRENT_BIAS, width);
    structure_add_matmul(model, ROLE_RECURRENT_OUT, model->shape.width, width);
}
