#include "base/random.h"

#include <math.h>

// The finaliser of SplitMix64 (Steele, Lea and Flood, 2014).
static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

uint64_t random_bits(uint64_t key, uint64_t index) {
    return mix(mix(key) + (index + 1) * 0x9e3779b97f4a7c15U);
}

double random_uniform(uint64_t key, uint64_t index) {
    return (double)(random_bits(key, index) >> 11) * 0x1p-53;
}

// Box-Muller, on the two halves of one draw.
float random_normal(uint64_t key, uint64_t index) {
    const uint64_t bits = random_bits(key, index);
    const double radius = sqrt(-2 * log(((double)(bits >> 32) + 0.5) * 0x1p-32));
    return (float)(radius * cos(2 * M_PI * (double)(uint32_t)bits * 0x1p-32));
}

// A Feistel network permutes the next even power of two; stepping on until the result is in range
// leaves a permutation of the range.
uint64_t random_permute(uint64_t key, uint64_t index, uint64_t count) {
    enum { ROUNDS = 6 };
    int half_bits = 2;
    while (half_bits < 32 && (count - 1) >> (2 * half_bits) != 0) {
        half_bits++;
    }
    const uint64_t half_mask = ((uint64_t)1 << half_bits) - 1;
    do {
        uint64_t left = index >> half_bits;
        uint64_t right = index & half_mask;
        for (uint64_t round = 0; round < ROUNDS; round++) {
            const uint64_t mixed = left ^ (random_bits(key, right * ROUNDS + round) & half_mask);
            left = right;
            right = mixed;
        }
        index = left << half_bits | right;
    } while (index >= count);
    return index;
}
