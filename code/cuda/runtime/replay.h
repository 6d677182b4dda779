// A back end's `repeat`, as a CUDA graph. The first round runs call by call, which loads the
// kernels and makes the matmul plans. The second is captured, and from then on a round is one
// launch.
#pragma once

#include "cuda/runtime/queue.h"
#include "ops/backend.h"

// Starts zeroed.
typedef struct {
    Enqueue *enqueue;
    void *context;
    cudaGraphExec_t graph; // NULL until the second round
    bool too_large;        // for the memory that is left, so every round runs call by call
} Replay;

void replay_run(Replay *replay, Queue *queue, Enqueue *enqueue, void *context);

// Makes the next round a first one. Rounds that are under way still finish.
void replay_forget(Replay *replay);
