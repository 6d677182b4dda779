// A priority queue of 64-bit keys, smallest first. Callers pack what they need into the key.
#pragma once

#include "base/memory.h"

// Start from {0}, and free `keys`.
typedef struct {
    uint64_t *keys;
    int64_t count, capacity;
} Heap;

static inline void heap_rise(Heap *heap, int64_t place, uint64_t key) {
    for (; place > 0 && heap->keys[(place - 1) / 2] > key; place = (place - 1) / 2) {
        heap->keys[place] = heap->keys[(place - 1) / 2];
    }
    heap->keys[place] = key;
}

static inline Status heap_push(Heap *heap, uint64_t key) {
    TRY(RESERVE(&heap->keys, &heap->capacity, heap->count + 1));
    heap_rise(heap, heap->count++, key);
    return STATUS_OK;
}

// The hole at the top sinks to a leaf, and the last key fills it.
static inline uint64_t heap_pop(Heap *heap) {
    const uint64_t smallest = heap->keys[0];
    const uint64_t last = heap->keys[--heap->count];
    int64_t hole = 0;
    for (int64_t child = 1; child < heap->count; child = 2 * hole + 1) {
        child += child + 1 < heap->count && heap->keys[child + 1] < heap->keys[child];
        heap->keys[hole] = heap->keys[child];
        hole = child;
    }
    heap_rise(heap, hole, last);
    return smallest;
}
