// Times one kernel alone: on random operands, call after call, with nothing in between. Each
// function binds a workload of its own, so the back end must not be serving a model.
#pragma once

#include "ops/backend.h"

// Of one call. Operations count a multiply-add as two, and no product that is only a recomputation.
typedef struct {
    double seconds, operations;
} PassTime;

typedef struct {
    PassTime forward, backward;
} KernelPasses;

typedef struct {
    int64_t tokens, in, out; // `in` is a multiple of 32
} MatmulSize;

// A linear layer, with the rounding and packing of all but its weight.
Status time_matmul(Backend *backend, const Precision *precision, MatmulSize size,
                   KernelPasses *passes);

Status time_attention(Backend *backend, const AttentionShape *shape, KernelPasses *passes);

// The operations of attention's forward pass, over the pairs that its window allows. The backward
// pass has twice as many.
double attention_operations(const AttentionShape *shape);
