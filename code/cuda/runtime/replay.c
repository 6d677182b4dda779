#include "cuda/runtime/replay.h"

#include "base/log.h"

static void instantiate(Replay *replay, Queue *queue, cudaGraph_t graph) {
    queue_note_launches(queue);
    const cudaError_t error = cudaGraphInstantiateWithFlags(&replay->graph, graph, 0);
    if (error == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        log_line("warning: the GPU has no memory left for a step's graph; steps will be slower");
        replay->too_large = true;
    } else {
        queue_check(queue, "cudaGraphInstantiateWithFlags", error);
    }
}

static void capture(Replay *replay, Queue *queue) {
    if (!QUEUE_CALL(queue, cudaStreamBeginCapture, queue->stream,
                    cudaStreamCaptureModeThreadLocal)) {
        return;
    }
    replay->enqueue(replay->context);
    cudaGraph_t graph = NULL;
    if (QUEUE_CALL(queue, cudaStreamEndCapture, queue->stream, &graph)) {
        instantiate(replay, queue, graph);
        QUEUE_CALL(queue, cudaGraphDestroy, graph);
    }
}

void replay_run(Replay *replay, Queue *queue, Enqueue *enqueue, void *context) {
    if (replay->enqueue != enqueue || replay->context != context) {
        replay_forget(replay);
        replay->enqueue = enqueue;
        replay->context = context;
    } else if (replay->graph == NULL && !replay->too_large && !queue_has_failed(queue)) {
        capture(replay, queue);
    }
    if (replay->graph != NULL) {
        QUEUE_CALL(queue, cudaGraphLaunch, replay->graph, queue->stream);
    } else {
        enqueue(context);
    }
}

void replay_forget(Replay *replay) {
    if (replay->graph != NULL) {
        cudaGraphExecDestroy(replay->graph);
    }
    *replay = (Replay){0};
}
