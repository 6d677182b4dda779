// A model on a device. All of its memory is planned and allocated once, at creation.
#pragma once

#include "gpt/shape/family.h"
#include "ops/backend.h"
#include "ops/batch.h"

// Stored gradients are this multiple of the gradient of the *summed* weighted loss. That keeps them
// in fp16's range, and lets micro-batches and ranks simply add theirs.
#define LOSS_SCALE 256.0F

struct ModelPlan {
    ModelShape shape;
    Precision precision;
    // [matmul_count], for recipes that rotate; NULL if the model has seen no text.
    const Outliers *outliers;
    int64_t sequences;   // the most in a batch
    int64_t micro_batch; // the most that pass through the layers at once; 0 for all
    int64_t length;      // the most tokens in a sequence
    bool training;       // plan for model_backward
    bool recompute;      // keep only each layer's input, and run the layer again going backward
    bool tally;          // count what rounding does to each matmul's operands
    const char *frozen;  // as for parameters_freeze
    bool overlaid;       // all layers' weights lie in the same memory; see gpt/layerwise.h
    // For model_extend alone: how many tokens back a token can see at most, and the format in which
    // their keys and values are kept (fp32, fp16, bf16 or e4m3). `length` is then the most tokens
    // that pass through the layers at once, and `sequences` is 1. A recurrent model keeps only its
    // states, and needs any context above 0.
    int64_t context;
    Format cache;
};

typedef struct Model Model;

// A model's matmuls are each layer's in order, and last the output layer's.
int64_t matmul_count(const ModelShape *shape);

// The weight of one of them, or the first if it stacks several.
const Parameter *matmul_weight(const ModelShape *shape, const ParameterList *list, int64_t index);

// Whether int8 rotates, also if `choice` leaves that open.
bool model_rotates(const Family *family, const PrecisionChoice *choice);

// backend_resolve_precision, with defaults that are safe for the architecture too.
Status model_resolve_precision(const Backend *backend, const Family *family,
                               PrecisionChoice *choice, Precision *precision);

// What carries one token to another, "attention" or "recurrence", and the name of its arithmetic.
typedef struct {
    const char *name, *format;
} Mixing;

Mixing model_mixing(const Family *family, const Precision *precision);

// The device memory that model_create would take, without taking it.
Status model_bytes(const Backend *backend, const ModelPlan *plan, size_t *bytes);

// The back end's check_libraries for this model, which model_create also calls.
Status model_check_libraries(Backend *backend, const ModelPlan *plan);

// The attention of the layer with the widest window, on a full micro-batch. It has no heads if the
// model has no attention.
AttentionShape model_widest_attention(const ModelPlan *plan);

// The weights start as zeros. The back end must outlive the model, and serves no other meanwhile.
Status model_create(Backend *backend, const ModelPlan *plan, Model **model);
void model_destroy(Model *model); // accepts NULL

const ParameterList *model_parameters(const Model *model);

// Flat arrays in the back end's memory, laid out as the parameter list says.
float *model_weights(const Model *model);
float *model_gradients(const Model *model); // NULL unless training

// Uploads a flat array of weights, and packs them.
void model_set_weights(Model *model, const float *weights);

// Enqueues the rounding of the weights for the matmuls, which must follow any change to them.
void model_pack_weights(Model *model);

// The same in parts, for parameters that change in order: rounds the matrix that ends with this
// one.
void model_pack_after(Model *model, const Parameter *changed);

// The step's state in the back end's memory, for the caller to upload before model_backward.
StepInput *model_step_input(const Model *model);

// Uploads the batch that the next passes work on. The input id `vocab` is a dropped token.
// `first_token` is where the batch starts in the global one, which keys the dither.
void model_set_batch(Model *model, const Batch *batch, int64_t first_token);

// Uploads channel dropout's factors, [width], which only model_backward applies. They start as
// ones.
void model_set_channel_mask(Model *model, const float *mask);

// Enqueues the forward pass, which leaves the losses.
void model_forward(Model *model);

// Enqueues the forward and backward passes, which leave the losses and overwrite the gradients.
// The calls depend only on the batch's shape and `first_token`, so a back end may `repeat` them.
void model_backward(Model *model);

// Is told, while model_backward enqueues, that no later operation will touch the gradients from the
// float `first` on. `first` falls with each call, and is 0 in the last.
typedef struct {
    void (*finished)(void *context, int64_t first);
    void *context;
} GradientWatcher;

void model_watch_gradients(Model *model, GradientWatcher watcher);

// Waits, and gives each prediction's unweighted loss: [sequences, length].
Status model_read_losses(Model *model, float *losses);

// Runs the forward pass, and gives the logits of `count` tokens of the batch from the `first` on:
// [count, vocab].
Status model_read_logits(Model *model, int64_t first, int64_t count, float *logits);

// Appends any number of tokens, at least one, to the text that a model with a `context` has read,
// and gives the logits of the token to follow: [vocab].
Status model_extend(Model *model, const int32_t *tokens, int64_t count, float *logits);

// Makes that text empty.
void model_rewind(Model *model);

// The states in which that text has left a recurrent model: [layers, inner].
Status model_read_states(Model *model, float *states);

// After model_backward on a batch that is one micro-batch: the residual stream as it left a layer,
// [tokens, width].
Status model_read_layer_output(Model *model, int64_t layer, float *output);

// What rounding has done to one matmul's operands since the model was created.
typedef struct {
    const Parameter *first; // the matmul's weight; some stack several parameters
    int64_t parameter_count;
    Quantizer quantizer; // of the weight, in the forward pass
    Outliers outliers;
    Tally inputs, gradients;
} MatmulTally;

// Needs plan.tally. The caller frees the array.
Status model_read_tallies(Model *model, MatmulTally **tallies, int64_t *count);
