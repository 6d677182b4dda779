// Opens token files and draws batches as fast as it can. data.py runs it, and reads its JSON.

#include "base/clock.h"
#include "data/dataset.h"

#include <stdio.h>
#include <stdlib.h>

enum { SEQUENCES = 64, LENGTH = 1024, TOKENS = SEQUENCES * LENGTH, STEPS = 1500 };

// Not getrusage, whose peak starts from that of the parent process.
static long peak_resident_kib(void) {
    FILE *status = fopen("/proc/self/status", "re");
    char line[256];
    long peak = 0;
    while (status != NULL && fgets(line, sizeof line, status) != NULL) {
        if (text_starts_with(text_of(line), text_of("VmHWM:"))) {
            peak = strtol(line + strlen("VmHWM:"), NULL, 10);
        }
    }
    if (status != NULL) {
        fclose(status);
    }
    return peak;
}

static Status draw(Dataset *dataset, double started) {
    static int32_t tokens[TOKENS];
    static int32_t targets[TOKENS];
    static int32_t starts[TOKENS];
    static float weights[TOKENS];
    const Batch batch = {SEQUENCES, LENGTH, tokens, targets, weights, starts};
    TRY(dataset_train_batch(dataset, 0, 0, &batch));
    const double first_batch = clock_seconds();
    for (int64_t step = 1; step <= STEPS; step++) {
        TRY(dataset_train_batch(dataset, step, 0, &batch));
    }
    printf("{\"first_batch_s\": %g, \"tokens_per_s\": %g, \"resident_bytes\": %ld}\n",
           first_batch - started, (double)STEPS * TOKENS / (clock_seconds() - first_batch),
           1024 * peak_resident_kib());
    return STATUS_OK;
}

int main(int argc, const char **argv) {
    const double started = clock_seconds();
    DataOptions options = DATA_DEFAULTS;
    options.train = (Paths){argv + 1, argc - 1};
    options.mask_documents = true;
    options.batch = SEQUENCES;
    options.length = LENGTH;
    Dataset *dataset;
    Status status = dataset_open(&options, &dataset);
    if (status == STATUS_OK) {
        status = draw(dataset, started);
    }
    dataset_close(dataset);
    if (status != STATUS_OK) {
        fprintf(stderr, "%s\n", error_message());
    }
    return (int)status;
}
