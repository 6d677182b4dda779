#include "data/order.h"

#include "base/random.h"
#include "base/size.h"

// What an epoch's key is used for. Its pools take the numbers that follow.
enum { DRAW_OFFSET, DRAW_BLOCKS, DRAW_FIRST_POOL };

Order order_plan(int64_t tokens, int64_t length, uint64_t seed) {
    Order order = {.key = random_bits(seed, RANDOM_DATA_ORDER), .tokens = tokens, .length = length};
    // One sample fewer than would fit, which leaves room for any offset.
    order.samples = max_i64(tokens / length - 1, 1);
    order.block_samples = min_i64(max_i64(BLOCK_TOKENS / length, 1), order.samples);
    order.blocks = order.samples / order.block_samples;
    order.pools = ceil_div(order.blocks, POOL_BLOCKS);
    return order;
}

static uint64_t draw(const Order *order, int64_t pool, int64_t use) {
    return random_bits(random_bits(order->key, (uint64_t)(pool / order->pools)), (uint64_t)use);
}

// Pools share an epoch's blocks evenly, so that the last mixes as well as the first.
static int64_t blocks_before(const Order *order, int64_t pool_in_epoch) {
    return pool_in_epoch * order->blocks / order->pools;
}

static int64_t pool_samples(const Order *order, int64_t pool) {
    const int64_t index = pool % order->pools;
    const int64_t end = index + 1 < order->pools
                            ? blocks_before(order, index + 1) * order->block_samples
                            : order->samples;
    return end - blocks_before(order, index) * order->block_samples;
}

SamplePlace order_sample(const Order *order, int64_t position) {
    const int64_t in_epoch = position % order->samples;
    const int64_t dealt = min_i64(in_epoch / order->block_samples, order->blocks - 1);
    const int64_t index = ((dealt + 1) * order->pools - 1) / order->blocks; // inverts blocks_before
    const int64_t pool = position / order->samples * order->pools + index;
    const int64_t in_pool = in_epoch - blocks_before(order, index) * order->block_samples;
    const int64_t sample =
        (int64_t)random_permute(draw(order, pool, DRAW_FIRST_POOL + index), (uint64_t)in_pool,
                                (uint64_t)pool_samples(order, pool));
    return (SamplePlace){pool, sample / order->block_samples,
                         sample % order->block_samples * order->length};
}

int64_t order_most_pool_blocks(const Order *order) {
    return ceil_div(order->blocks, order->pools) + 1;
}

int64_t order_pool_blocks(const Order *order, int64_t pool) {
    return ceil_div(pool_samples(order, pool), order->block_samples);
}

TokenRange order_block(const Order *order, int64_t pool, int64_t block) {
    const int64_t spare = order->tokens - order->samples * order->length;
    const int64_t offset = (int64_t)(draw(order, pool, DRAW_OFFSET) % (uint64_t)spare);
    int64_t source = blocks_before(order, pool % order->pools) + block;
    if (source < order->blocks) {
        source = (int64_t)random_permute(draw(order, pool, DRAW_BLOCKS), (uint64_t)source,
                                         (uint64_t)order->blocks);
    }
    const int64_t first = source * order->block_samples;
    const int64_t samples = min_i64(order->block_samples, order->samples - first);
    return (TokenRange){offset + first * order->length, samples * order->length + 1};
}
