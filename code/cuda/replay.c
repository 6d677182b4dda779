#include "cuda/replay.h"

static void capture(Replay *replay, Queue *queue) {
    if (!QUEUE_CALL(queue, cudaStreamBeginCapture, queue->stream,
                    cudaStreamCaptureModeThreadLocal)) {
        return;
    }
    replay->enqueue(replay->context);
    cudaGraph_t graph = NULL;
    if (QUEUE_CALL(queue, cudaStreamEndCapture, queue->stream, &graph)) {
        QUEUE_CALL(queue, cudaGraphInstantiateWithFlags, &replay->graph, graph, 0);
        QUEUE_CALL(queue, cudaGraphDestroy, graph);
    }
}

void replay_run(Replay *replay, Queue *queue, Enqueue *enqueue, void *context) {
    if (replay->enqueue != enqueue || replay->context != context) {
        replay_forget(replay);
        replay->enqueue = enqueue;
        replay->context = context;
        enqueue(context);
        return;
    }
    if (replay->graph == NULL) {
        capture(replay, queue);
    }
    if (!queue_has_failed(queue)) {
        QUEUE_CALL(queue, cudaGraphLaunch, replay->graph, queue->stream);
    }
}

void replay_forget(Replay *replay) {
    if (replay->graph != NULL) {
        cudaGraphExecDestroy(replay->graph);
    }
    *replay = (Replay){0};
}
