#include "gpt/host_batch.h"

#include "base/memory.h"

Status host_batch_create(int64_t sequences, int64_t length, HostBatch *host) {
    const int64_t tokens = sequences * length;
    *host = (HostBatch){.batch = {.sequences = sequences, .length = length}};
    TRY(ALLOCATE(&host->batch.tokens, tokens));
    TRY(ALLOCATE(&host->batch.targets, tokens));
    TRY(ALLOCATE(&host->batch.weights, tokens));
    TRY(ALLOCATE(&host->batch.starts, tokens));
    return ALLOCATE(&host->losses, tokens);
}

void host_batch_destroy(HostBatch *host) {
    free(host->batch.tokens);
    free(host->batch.targets);
    free(host->batch.weights);
    free(host->batch.starts);
    free(host->losses);
    *host = (HostBatch){0};
}

double host_batch_weight(const HostBatch *host) {
    double sum = 0;
    for (int64_t i = 0; i < host->batch.sequences * host->batch.length; i++) {
        sum += host->batch.weights[i];
    }
    return sum;
}

double host_batch_loss(const HostBatch *host) {
    double sum = 0;
    for (int64_t i = 0; i < host->batch.sequences * host->batch.length; i++) {
        const double weight = host->batch.weights[i];
        sum += weight != 0 ? weight * host->losses[i] : 0;
    }
    return sum;
}
