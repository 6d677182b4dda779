#include "train/metrics.h"

#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

static Status cannot_write(const Metrics *metrics) {
    return FAILED("cannot write %s: %s", metrics->path, strerror(errno));
}

// The size of the file up to its last whole line of a step no later than `step`.
static size_t size_through(MappedFile file, int64_t step) {
    size_t end = file.size;
    while (end > 0) {
        const char *newline = memrchr(file.bytes, '\n', end - 1);
        const size_t start = newline != NULL ? (size_t)(newline + 1 - file.bytes) : 0;
        json_t *line = json_loadb(file.bytes + start, end - start, 0, NULL);
        const json_int_t its_step = json_integer_value(json_object_get(line, "step"));
        json_decref(line);
        if (file.bytes[end - 1] == '\n' && its_step > 0 && its_step <= step) {
            break;
        }
        end = start;
    }
    return end;
}

Status metrics_open(const char *folder, int64_t step, Metrics *metrics) {
    *metrics = (Metrics){0};
    TRY(path_join(folder, "metrics.jsonl", &metrics->path));
    metrics->stream = fopen(metrics->path, "ae");
    if (metrics->stream == NULL) {
        return cannot_write(metrics);
    }
    MappedFile file;
    TRY(file_map(metrics->path, &file));
    const off_t size = (off_t)size_through(file, step);
    file_unmap(&file);
    return ftruncate(fileno(metrics->stream), size) == 0 ? STATUS_OK : cannot_write(metrics);
}

void metrics_close(Metrics *metrics) {
    if (metrics->stream != NULL) {
        fclose(metrics->stream);
    }
    free(metrics->path);
    *metrics = (Metrics){0};
}

static Status describe(const MetricsLine *line, json_t *object) {
    TRY(json_put(object, "step", json_integer(line->step)));
    TRY(json_put(object, "loss", json_of_number(line->loss)));
    TRY(json_put(object, "lr", json_of_number(line->lr)));
    TRY(json_put(object, "grad_norm", json_of_number(line->gradient_norm)));
    TRY(json_put(object, "tokens_per_s", json_of_number(line->tokens_per_s)));
    TRY(json_put(object, "seconds", json_of_number(line->seconds)));
    if (line->validated) {
        TRY(json_put(object, "val_loss", json_of_number(line->val_loss)));
    }
    return line->skipped ? json_put(object, "skipped", json_true()) : STATUS_OK;
}

Status metrics_append(Metrics *metrics, const MetricsLine *line) {
    json_t *object = json_object();
    char *text = NULL;
    Status status = describe(line, object);
    if (status == STATUS_OK) {
        status = json_line(object, JSON_REAL_PRECISION(10), &text);
    }
    if (status == STATUS_OK && (fputs(text, metrics->stream) < 0 || fflush(metrics->stream) != 0)) {
        status = cannot_write(metrics);
    }
    free(text);
    json_decref(object);
    return status;
}

Status metrics_sync(Metrics *metrics) {
    return fsync(fileno(metrics->stream)) == 0 ? STATUS_OK : cannot_write(metrics);
}
