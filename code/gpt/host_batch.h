// A Batch that owns its arrays, with room for the losses that the model gives back.
#pragma once

#include "base/error.h"
#include "ops/batch.h"

typedef struct {
    Batch batch;
    float *losses; // [sequences, length]
} HostBatch;

// All zeros. Destroy `host` even if this fails.
Status host_batch_create(int64_t sequences, int64_t length, HostBatch *host);
void host_batch_destroy(HostBatch *host); // accepts a zeroed one

// The sum of the weights, and the sum of the weighted losses.
double host_batch_weight(const HostBatch *host);
double host_batch_loss(const HostBatch *host);
