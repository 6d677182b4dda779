// metrics.jsonl: one JSON object a line, in the order of their steps.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
    int64_t step; // finished steps
    double loss, lr, gradient_norm;
    double tokens_per_s; // of the steps alone, since the line before
    double seconds;      // since the run began, over all its sittings
    bool skipped, validated;
    double val_loss;
} MetricsLine;

typedef struct {
    char *path;
    FILE *stream;
} Metrics;

// Opens the file in a run folder to go on after `step`: later lines and a torn one are removed.
// Close `metrics` even if this fails.
Status metrics_open(const char *folder, int64_t step, Metrics *metrics);
void metrics_close(Metrics *metrics); // accepts a zeroed one

Status metrics_append(Metrics *metrics, const MetricsLine *line);
Status metrics_sync(Metrics *metrics);
