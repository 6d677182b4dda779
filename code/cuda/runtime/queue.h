// A stream of work for the GPU, and the first thing that went wrong with it.
#pragma once

#include "base/error.h"

#include <cuda_runtime_api.h>
#include <stdbool.h>

typedef struct {
    cudaStream_t stream;
    char fault[256]; // empty while all is well; nothing mends a fault
} Queue;

// Keeps a fault for queue_wait to report, unless there is one already.
void queue_fail(Queue *queue, const char *format, ...) PRINTF_LIKE(2);

// Whether a call of the runtime succeeded. Its failure is a fault.
#define QUEUE_CALL(queue, function, ...) queue_check((queue), #function, function(__VA_ARGS__))
bool queue_check(Queue *queue, const char *what, cudaError_t error);

// Makes a fault of any launch that was refused. The runtime keeps that error until it is asked, so
// launchers need not ask, but this must come before a call whose own error will be cleared.
void queue_note_launches(Queue *queue);

// Waits for all the work so far, and returns the fault if there is one.
Status queue_wait(Queue *queue);

static inline bool queue_has_failed(const Queue *queue) {
    return queue->fault[0] != '\0';
}
