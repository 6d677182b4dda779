#include "infer/score.h"

#include "base/interrupt.h"
#include "base/log.h"
#include "base/size.h"
#include "infer/host_batch.h"

enum { LOSS, WEIGHT, INTERRUPTIONS, SUMS };

static Status score_batch(Model *model, Dataset *dataset, Span windows, HostBatch *host,
                          double *sums) {
    host->batch.sequences = windows.count;
    TRY(dataset_val_batch(dataset, windows.first, &host->batch));
    model_set_batch(model, &host->batch, 0);
    model_forward(model);
    TRY(model_read_losses(model, host->losses));
    sums[LOSS] += host_batch_loss(host);
    sums[WEIGHT] += host_batch_weight(host);
    return STATUS_OK;
}

static Status score_batches(Model *model, Dataset *dataset, const ScoreOptions *options,
                            HostBatch *host, double *sums) {
    const int64_t windows = dataset_facts(dataset)->val_windows;
    const int64_t batches = ceil_div(windows, options->sequences);
    const int64_t count =
        options->most_batches > 0 ? min_i64(options->most_batches, batches) : batches;
    for (int64_t i = 0; i < count; i++) {
        if (interrupt_signal() != 0) {
            sums[INTERRUPTIONS] = 1;
            break;
        }
        const int64_t first = i * (batches / count) * options->sequences;
        Span own =
            share_of(team_place(options->team), min_i64(options->sequences, windows - first));
        own.first += first;
        if (own.count > 0) {
            TRY(score_batch(model, dataset, own, host, sums));
        }
        if (options->show_progress) {
            log_progress("scoring %.0f%%  loss %.4f", 100 * (double)(i + 1) / (double)count,
                         sums[LOSS] / sums[WEIGHT]);
        }
    }
    return STATUS_OK;
}

Status score_validation(Model *model, Dataset *dataset, const ScoreOptions *options, Score *score) {
    double sums[SUMS] = {0};
    HostBatch host;
    Status status = host_batch_create(options->sequences, options->length, &host);
    if (status == STATUS_OK) {
        status = score_batches(model, dataset, options, &host, sums);
    }
    host_batch_destroy(&host);
    status = team_sum(options->team, status, sums, SUMS);
    *score = (Score){sums[LOSS] / sums[WEIGHT], (int64_t)sums[WEIGHT], sums[INTERRUPTIONS] > 0};
    return status;
}
