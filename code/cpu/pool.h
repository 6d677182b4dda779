// Threads that share loops with their caller, and a machine with other programs.
//
// Each thread starts on its own run of a loop's indices, and helps the others when that is done. So
// from one loop to the next it mostly meets rows that are in its own cache, and in memory that it
// was the first to touch. There is no barrier: the caller waits for the tasks that have been taken,
// and never for a thread that the system is not running.
#pragma once

#include "base/error.h"

#include <stdint.h>

enum { MOST_THREADS = 1024 };

typedef struct Pool Pool;

// `run` is called for ranges of at most `at_once` that together cover the indices below `count`.
// `thread` is 0 for the caller; no two calls with the same one overlap.
typedef struct {
    void (*run)(const void *context, int thread, int64_t first, int64_t end);
    const void *context;
    int64_t count, at_once;
} Loop;

// `threads` counts the caller. The others start when a loop first needs them; any that the system
// refuses are done without.
Status pool_create(int threads, Pool **pool);
void pool_destroy(Pool *pool);

// For one caller at a time, and not from within a loop.
void pool_run(Pool *pool, const Loop *loop);
