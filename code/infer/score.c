#include "infer/score.h"

#include "base/interrupt.h"
#include "base/log.h"
#include "base/size.h"
#include "infer/host_batch.h"

static Status score_batches(Model *model, Dataset *dataset, const ScoreOptions *options,
                            HostBatch *host, Score *score) {
    const int64_t windows = dataset_facts(dataset)->val_windows;
    const int64_t batches = ceil_div(windows, options->sequences);
    const int64_t count =
        options->most_batches > 0 ? min_i64(options->most_batches, batches) : batches;
    double loss = 0;
    double weight = 0;
    for (int64_t i = 0; i < count; i++) {
        if (interrupt_signal() != 0) {
            score->interrupted = true;
            break;
        }
        const int64_t first = i * (batches / count) * options->sequences;
        host->batch.sequences = min_i64(options->sequences, windows - first);
        TRY(dataset_val_batch(dataset, first, &host->batch));
        model_set_batch(model, &host->batch, 0);
        model_forward(model);
        TRY(model_read_losses(model, host->losses));
        loss += host_batch_loss(host);
        weight += host_batch_weight(host);
        if (options->show_progress) {
            log_progress("scoring %.0f%%  loss %.4f", 100 * (double)(i + 1) / (double)count,
                         loss / weight);
        }
    }
    score->loss = loss / weight;
    score->tokens = (int64_t)weight;
    return STATUS_OK;
}

Status score_validation(Model *model, Dataset *dataset, const ScoreOptions *options, Score *score) {
    *score = (Score){0};
    HostBatch host;
    Status status = host_batch_create(options->sequences, options->length, &host);
    if (status == STATUS_OK) {
        status = score_batches(model, dataset, options, &host, score);
    }
    host_batch_destroy(&host);
    return status;
}
