// xxHash, inlined: most of our keys are a few bytes long.
#pragma once

#include "base/text.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

// XXH3, whose values are frozen. Chain calls by passing one hash as the next seed.
static inline uint64_t hash_bytes(const void *bytes, size_t size, uint64_t seed) {
    return XXH3_64bits_withSeed(bytes, size, seed);
}

static inline uint64_t hash_number(uint64_t number, uint64_t seed) {
    return hash_bytes(&number, sizeof number, seed);
}
