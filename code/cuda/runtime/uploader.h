// Uploads that hold up neither the host nor the GPU. Bytes go into pinned memory, cross the bus on
// a stream of their own while earlier work runs, and take their place by a copy within the device,
// in the queue's order. Two stages take turns, so the host waits only if it gets a whole one ahead.
#pragma once

#include "cuda/runtime/queue.h"

enum { UPLOAD_STAGE_BYTES = 2 << 20 };

typedef struct {
    void *pinned, *device; // UPLOAD_STAGE_BYTES each
    cudaEvent_t drained;   // the queue has copied out all that the stage held
} UploadStage;

typedef struct {
    cudaStream_t stream;
    cudaEvent_t arrived; // the latest bytes have crossed the bus
    UploadStage stages[2];
    int current;
    size_t used; // of the current stage
} Uploader;

// A failure is the queue's fault. Destroy the uploader either way, once the queue is idle.
void uploader_create(Uploader *uploader, Queue *queue);
void uploader_destroy(Uploader *uploader);

void uploader_send(Uploader *uploader, Queue *queue, void *memory, const void *host, size_t bytes);
