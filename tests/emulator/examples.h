// Small kernels, sound and faulty, that show what the emulator does and what it catches.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { EXAMPLE_THREADS = 128 };

// Each leaves a value for every thread in `out`.
void example_reverse(int32_t *out, int with_barrier); // through shared memory: 127, 126 and so on
void example_warp_sums(int32_t *out);                 // of the threads' numbers
void example_copy(int32_t *out, const int32_t *in, int with_wait); // in[4 * thread]
void example_strided_store(int stride_words);

typedef enum {
    MISTAKE_BARRIER_IN_BRANCH,
    MISTAKE_SHUFFLE_IN_BRANCH,
    MISTAKE_MISALIGNED_LOAD,
    MISTAKE_FORGOTTEN_COPY,
    MISTAKE_SHARED_OVERRUN,
    MISTAKE_EMPTY_GRID,
    MISTAKE_HUGE_BLOCK,
    MISTAKE_SHARED_NOT_ALLOWED,
    MISTAKES,
} Mistake;

void example_mistake(Mistake mistake);

#ifdef __cplusplus
}
#endif
