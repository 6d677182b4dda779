// What a model remembers of one text that it reads piece by piece: keys and values, or a recurrent
// state. Any number of caches can take turns with one executor.
#pragma once

#include "gpt/weights.h"

// One block's. Attention has its keys and values here, oldest first; a recurrence, its state.
typedef struct {
    Tensor tensors[2];
    int64_t filled; // rows
} BlockCache;

typedef struct {
    const Weights *weights;
    Arena memory;
    BlockCache *blocks;
    int64_t position; // how many tokens it has been given
} Cache;

// For weights that were planned with a context. Destroy it even if this fails.
Status cache_plan(const Weights *weights, Cache *cache);
void cache_destroy(Cache *cache); // accepts a zeroed one

size_t cache_bytes(Cache *cache);
Status cache_allocate(Cache *cache);

// Makes the text empty.
void cache_rewind(Cache *cache);
