// The inside of a Model, shared by the files of this folder.
#pragma once

#include "gpt/model.h"

typedef struct Pass Pass;

// A matmul on one parameter, or on several that follow each other.
typedef struct {
    const Parameter *first;
    int64_t parameter_count;
    const Parameter *gain, *bias; // of the norm before it; NULL for none
    Weight *weight;
    Tensor gradient; // absent unless it is trained
    Tally *tallies;  // of its inputs, then of its gradients; NULL unless plan.tally
} Linear;

// The residual stream between two blocks. The addition is left for the next norm to fuse.
typedef struct {
    Tensor x;
    Tensor addend; // absent before the first block
} Residual;

// A matmul and its input, as the backward pass comes to them.
typedef struct {
    const Linear *linear;
    Tensor x;
} Applied;

// A gradient on its way to a matmul, with what its writer has noted of it.
typedef struct {
    Tensor tensor;
    Peaks peaks;
} Gradient;

// The layers of a model. The embedding before them, the output layer after them, micro-batches and
// recomputation are the same for all.
struct LayerKind {
    // Carve the tensors that a layer keeps for its backward pass, and those that all layers use in
    // turn, into host structs of the given sizes.
    size_t kept_bytes, shared_bytes;
    void (*take_kept)(const Pass *pass, Arena *arena, void *kept);
    void (*take_shared)(const Pass *pass, Arena *arena, void *shared);

    // Carves what the layers keep from one pass to the next, such as a cache.
    void (*take_lasting)(Model *model, Arena *arena);

    // Adds the layers' own operations to a workload that has their matmuls.
    void (*describe_work)(const ModelPlan *plan, Workload *workload);

    // Readies the layers for `count` tokens of a text, from the position `first` on. At 0 they
    // forget the text before.
    Status (*seek)(Model *model, int64_t first, int64_t count);

    // A layer first adds up `residual` into pass->inputs[layer]. With `recomputing`, only the kept
    // tensors are wanted.
    Residual (*forward)(const Pass *pass, int64_t layer, Residual residual, bool recomputing);

    // The matmul that makes the layer's output.
    Applied (*closing)(const Pass *pass, int64_t layer);

    // Turns pass->d_x from the gradient of the layer's output into that of its input, and likewise
    // its peaks. Those of the input are for `below`, which is the next matmul to read it, if any.
    Peaks (*backward)(const Pass *pass, int64_t layer, Peaks peaks, Applied below);
};

// A decoder's layer is attention and then a feed-forward block, with these matmuls.
extern const LayerKind decoder_layers;
enum { DECODER_HEADS, DECODER_MIX, DECODER_EXPAND, DECODER_CONTRACT, DECODER_LINEARS };

// A recurrent layer's matmuls make its inputs and gates, drive the state, feed it back, and read
// it.
extern const LayerKind recurrent_layers;
enum { RECURRENT_IN, RECURRENT_DRIVE, RECURRENT_STATE, RECURRENT_OUT, RECURRENT_LINEARS };

// One layer's keys and values of the latest tokens, oldest first.
typedef struct {
    Tensor k, v;
    int64_t filled; // rows
} LayerCache;

// The output layer's tensors.
typedef struct {
    Tensor x;                // fp32 [T, width]: the finished residual stream
    Tensor normed;           // [T, width]
    Tensor logits;           // fp32 [chunk, vocab]; their gradient takes their place
    Tensor d_normed;         // [T, width]
    float *target_gradients; // [chunk]
} OutputTensors;

// One micro-batch on its way through the model. T is `tokens`.
struct Pass {
    const Model *model;
    Backend *backend;
    const BackendOps *ops;
    int64_t sequences, length, tokens;
    int64_t first_token; // in the model's batch
    bool training;
    Tensor *inputs; // [layers]: the residual stream entering each layer, fp32 [T, width]
    char *kept;     // [layers] of the architecture's kept tensors
    void *shared;
    OutputTensors output;
    Tensor d_x; // fp32 [T, width]: the gradient of the residual stream
};

// Is told of a forward pass's steps before they are enqueued. Either function may be NULL.
typedef struct {
    void (*before_layer)(void *context, int64_t layer, Residual *residual);
    void (*before_matmul)(void *context, const Linear *linear, Tensor x);
    void *context;
} ForwardWatcher;

struct Model {
    Backend *backend;
    ModelPlan plan;
    const Family *family;
    ParameterList parameters;

    // Each layer's matmuls in order, and last the output layer's.
    Linear *linears;
    Weight *linear_weights;
    int64_t linear_count;

    // Everything below points into this one block of the back end's memory.
    void *memory;
    size_t memory_bytes;
    float *weights, *gradients;
    float *rope;         // [length, head_width]
    float *channel_mask; // [width]
    StepInput *step;
    Batch batch;         // its arrays are in the back end's memory
    int64_t first_token; // of the batch, in the global one
    float *losses;       // [sequences, length]
    void *scratch;
    LayerCache *caches; // [layers], if there is a context
    LayerCache widened; // one layer's fp8 cache in bf16, as attention takes it
    float *states;      // [layers, inner]: of recurrent layers, if there is a context
    int64_t position;   // how many tokens the caches or states have been given
    GradientWatcher watcher;
    ForwardWatcher forward_watcher;
    Arena activations; // carved anew for each pass
    Pass pass;
};

static inline const Linear *layer_linear(const Model *model, int64_t layer, int64_t index) {
    return &model->linears[layer * model->family->linear_count + index];
}

static inline const Linear *head_linear(const Model *model) {
    return &model->linears[model->linear_count - 1];
}

// The most sequences in a pass.
static inline int64_t pass_sequences(const ModelPlan *plan) {
    return plan->micro_batch > 0 ? plan->micro_batch : plan->sequences;
}

// A parameter's part of the flat weights or gradients; absent if `flat` is NULL.
Tensor parameter_tensor(const Parameter *parameter, float *flat);

// Its gradient; absent unless it is being trained.
Tensor parameter_gradient(const Model *model, const Parameter *parameter);

// Downloads an fp32 tensor without its padding.
Status download_tensor(Backend *backend, float *host, Tensor tensor);

// A layer's attention, without sequences or a length.
AttentionShape attention_shape(const ModelPlan *plan, int64_t layer);

// Those entries of a decoder's LayerKind.
void cache_take(Model *model, Arena *arena);
void cache_describe_work(const ModelPlan *plan, Workload *workload);
Status cache_seek(Model *model, int64_t first, int64_t count);

// Appends the keys and values of `op` to a layer's cache, and has `op` attend to the whole cache.
void cache_attend(const Pass *pass, int64_t layer, AttentionForward *op);

// Points model->pass at some sequences of the batch, and carves its tensors from the activations.
const Pass *pass_begin(Model *model, int64_t first_sequence, int64_t sequences, int64_t length,
                       bool training);

// The most tokens whose logits exist at once, in a pass of `tokens`.
int64_t logit_chunk(const Model *model, int64_t tokens);

// Tensors with a row for each token of the pass: kept between operations, or a matmul's input.
Tensor take_activations(const Pass *pass, Arena *arena, int64_t cols);
Tensor take_state(const Pass *pass, Arena *arena, int64_t cols);

// `x` as the output of the operation that rounds it for `linear`, so that a tally counts it. A
// matmul that rotates does both itself.
Tensor input_of(const Linear *linear, Tensor x);

// The norm whose output `linear` multiplies: adds up `residual` into `sum`, and writes `normed`.
void apply_norm(const Pass *pass, const Linear *linear, Residual residual, Tensor sum,
                Tensor normed);

// Where the writer of a matmul's dY should note its peaks (ops/peaks.h). They are absent if nothing
// would read them.
Peaks expect_gradient(const Pass *pass, Applied matmul);

// Gives pass->d_x its gradient: the output layer's norm sets it, and any other adds to it. Returns
// its peaks for the matmul `next`.
Peaks differentiate_norm(const Pass *pass, const Linear *linear, Tensor sum, Tensor d_normed,
                         Applied next);

// Both return a product (ops/linear.h), for which `y` or `dx` is offered. `first_row` is where the
// rows start in the pass.
Tensor apply_linear(const Pass *pass, const Linear *linear, Tensor x, Tensor y);
Tensor differentiate_linear(const Pass *pass, Applied matmul, int64_t first_row, Gradient dy,
                            Tensor dx);

// A norm and then its matmul, with which every block starts. `out` and `d_normed` are offered for
// the products.
Tensor open_block(const Pass *pass, const Linear *linear, Residual residual, Tensor sum,
                  Tensor normed, Tensor out);
Peaks open_block_backward(const Pass *pass, Applied matmul, Tensor sum, Gradient d_out,
                          Tensor d_normed, Applied next);

// The output layer: the last norm, the head and the loss.
void output_take(const Pass *pass, Arena *arena, OutputTensors *tensors);
Gradient output_logits(const Pass *pass, int64_t first, int64_t count); // at most a chunk
void output_losses(const Pass *pass); // in training, also the head's gradient

// The embedding, the layers and the last norm.
void pass_forward(const Pass *pass);
