// The order of training, as pure functions of the seed.
//
// Each epoch cuts the tokens into samples, from an offset of its own. Neighbouring samples form
// blocks, about a shard's frame in size. The blocks of all files are shuffled and dealt into pools,
// and the samples of each pool are shuffled in turn. So only one pool need be in memory.
//
// Stored runs depend on all of this: they resume from nothing but a step number.
#pragma once

#include <stdint.h>

enum { BLOCK_TOKENS = 1 << 15, POOL_BLOCKS = 256 };

typedef struct {
    uint64_t key;
    int64_t tokens;
    int64_t length;        // a sample has length + 1 tokens, and shares its last with the next
    int64_t samples;       // in an epoch
    int64_t block_samples; // in a whole block
    int64_t blocks;        // whole ones; an epoch's last pool also gets the samples left over
    int64_t pools;         // in an epoch; pools are numbered on through all epochs
} Order;

// Needs more than `length` tokens.
Order order_plan(int64_t tokens, int64_t length, uint64_t seed);

typedef struct {
    int64_t pool;
    int64_t block;  // in the pool
    int64_t offset; // tokens into the block
} SamplePlace;

// Where the sample lies that comes at `position` of the whole run.
SamplePlace order_sample(const Order *order, int64_t position);

typedef struct {
    int64_t first, count; // tokens
} TokenRange;

int64_t order_most_pool_blocks(const Order *order);
int64_t order_pool_blocks(const Order *order, int64_t pool);
TokenRange order_block(const Order *order, int64_t pool, int64_t block);
