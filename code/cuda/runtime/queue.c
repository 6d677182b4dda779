#include "cuda/runtime/queue.h"

#include <stdarg.h>
#include <stdio.h>

void queue_fail(Queue *queue, const char *format, ...) {
    if (!queue_has_failed(queue)) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(queue->fault, sizeof queue->fault, format, arguments);
        va_end(arguments);
    }
}

bool queue_check(Queue *queue, const char *what, cudaError_t error) {
    if (error != cudaSuccess) {
        queue_fail(queue, "%s: %s", what, cudaGetErrorString(error));
    }
    return error == cudaSuccess;
}

void queue_note_launches(Queue *queue) {
    queue_check(queue, "launching a kernel", cudaGetLastError());
}

Status queue_wait(Queue *queue) {
    queue_note_launches(queue);
    queue_check(queue, "running a kernel", cudaStreamSynchronize(queue->stream));
    return queue_has_failed(queue) ? FAILED("the GPU failed in %s", queue->fault) : STATUS_OK;
}
