// Attention through cuDNN, where it applies: 16 bits, a full window, no slope and no cached keys.
//
// cuDNN's batch has a fixed number of slots for documents (slots.h), since its deterministic
// backward pass needs a workspace of heads * length^2 values for each. octet's own kernels take the
// documents that are left over. Which of the two computes a token depends only on earlier tokens.
#pragma once

#include "cuda/attention/attention.h"
#include "cuda/cudnn/sdpa.h"
#include "cuda/runtime/queue.h"
#include "ops/backend.h"

typedef struct {
    SdpaShape shape;
    const SdpaPlan *plan; // NULL if it was refused
    size_t workspace_bytes;
} KeptPlan;

// Starts zeroed. The library is loaded at its first use.
typedef struct {
    Sdpa *sdpa;
    KeptPlan *plans;
    int64_t plan_count, plan_capacity;
    SdpaShape *checked; // without strides: the workloads that have passed cudnn_check
    int64_t checked_count, checked_capacity;
} Cudnn;

// One plan serves all of a workload's smaller batches and lengths.
typedef struct {
    SdpaShape largest; // without strides; it has no slots if the workload has no use for cuDNN
    SdpaMemory memory; // without tensors
    size_t workspace_bytes;
    int32_t *served_sequences;
} CudnnScratch;

// What one operation runs on.
typedef struct {
    Cudnn *cudnn;
    const CudnnScratch *scratch;
    CudaAttention own;
} CudnnAttention;

CudnnScratch cudnn_take_scratch(Arena *arena, int capability, const Workload *workload);

// Once the stream's work is over, and its graphs are destroyed.
void cudnn_close(Cudnn *cudnn);

// Operations of the workload. These enqueue nothing and return false if cuDNN does not apply, is
// missing, or refuses. The first of each shape makes a plan, and so must not be captured.
bool cudnn_forward(const CudnnAttention *device, Queue *queue, const AttentionForward *op);
bool cudnn_backward(const CudnnAttention *device, Queue *queue, const AttentionBackward *op);

// The same for cudnn_check, with the reason for a failure. `backward` is NULL in a forward pass.
Status cudnn_attend(const CudnnAttention *device, const AttentionForward *op,
                    const AttentionBackward *backward);

// Whether two shapes would have the same plan.
bool cudnn_same_shape(const SdpaShape *a, const SdpaShape *b);

// cuDNN's part of a back end's check_libraries.
Status cudnn_check(Backend *backend, const Workload *workload);
