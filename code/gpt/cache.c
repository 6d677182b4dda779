#include "gpt/pass.h"

#include "base/memory.h"
#include "ops/arena_block.h"

Status cache_plan(const Weights *weights, Cache *cache) {
    *cache = (Cache){.weights = weights};
    return ALLOCATE(&cache->blocks, weights->structure.block_count);
}

void cache_destroy(Cache *cache) {
    if (cache->weights != NULL) {
        arena_release(cache->weights->backend, &cache->memory);
    }
    free(cache->blocks);
    *cache = (Cache){0};
}

static size_t lay_out(Cache *cache, Arena *arena) {
    const Structure *structure = &cache->weights->structure;
    for (int64_t index = 0; index < structure->block_count; index++) {
        const Block *block = &structure->blocks[index];
        if (block->kind->take_cache != NULL) {
            block->kind->take_cache(block, &cache->weights->plan, arena, &cache->blocks[index]);
        }
    }
    return arena->used;
}

size_t cache_bytes(Cache *cache) {
    return lay_out(cache, &(Arena){0});
}

Status cache_allocate(Cache *cache) {
    TRY(arena_allocate(cache->weights->backend, cache_bytes(cache), &cache->memory));
    lay_out(cache, &cache->memory);
    return STATUS_OK;
}

void cache_rewind(Cache *cache) {
    cache->position = 0;
    for (int64_t index = 0; index < cache->weights->structure.block_count; index++) {
        cache->blocks[index].filled = 0;
    }
}
