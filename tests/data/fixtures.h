// Small files and batches for the tests of data/.
#pragma once

#include "base/file.h"
#include "base/memory.h"
#include "base/size.h"
#include "data/dataset.h"
#include "data/files/shard_writer.h"
#include "support/harness.h"

#define SAMPLES OCTET_SOURCE_DIR "/tests/data/samples"

#define PATHS(...)                                                                                 \
    ((Paths){(const char *[]){__VA_ARGS__}, COUNT_OF(((const char *[]){__VA_ARGS__}))})

static inline void write_text(const char *path, const char *text) {
    ASSERT_OK(file_write(path, text, strlen(text)));
}

// A headerless 32-bit file of the ids first, first + 1, ..., each of which thus tells its place.
static inline void write_counting(const char *path, int32_t first, int32_t count) {
    int32_t *ids;
    ASSERT_OK(ALLOCATE(&ids, count));
    for (int32_t i = 0; i < count; i++) {
        ids[i] = first + i;
    }
    ASSERT_OK(file_write(path, ids, (size_t)count * sizeof *ids));
    free(ids);
}

static inline void write_shards(const ShardPlan *plan, const int32_t *ids, int64_t count) {
    ShardWriter *writer;
    ShardTotals totals;
    ASSERT_OK(shard_writer_open(plan, &writer));
    ASSERT_OK(shard_writer_close(writer, shard_writer_add(writer, ids, count), &totals));
    ck_assert_int_eq(totals.shards, ceil_div(count, plan->shard_tokens));
}

static inline Tokenizer *open_tokenizer(const char *name) {
    Tokenizer *tokenizer;
    ASSERT_OK(tokenizer_open(name, &tokenizer));
    return tokenizer;
}

static inline DataOptions training_on(Paths paths, int64_t length) {
    DataOptions options = DATA_DEFAULTS;
    options.train = paths;
    options.val_fraction = 0;
    options.length = length;
    options.threads = 2;
    return options;
}

static inline DataOptions scoring(Paths paths, int64_t length) {
    DataOptions options = training_on((Paths){0}, length);
    options.val = paths;
    return options;
}

static inline Dataset *open_dataset(const DataOptions *options) {
    Dataset *dataset;
    ASSERT_OK(dataset_open(options, &dataset));
    return dataset;
}

static inline void assert_refused(const DataOptions *options, const char *words) {
    Dataset *dataset;
    ASSERT_ERROR(dataset_open(options, &dataset), STATUS_BAD_INPUT, words);
}

static inline Batch new_batch(int64_t sequences, int64_t length) {
    Batch batch = {.sequences = sequences, .length = length};
    ASSERT_OK(ALLOCATE(&batch.tokens, sequences * length));
    ASSERT_OK(ALLOCATE(&batch.targets, sequences * length));
    ASSERT_OK(ALLOCATE(&batch.weights, sequences * length));
    ASSERT_OK(ALLOCATE(&batch.starts, sequences * length));
    return batch;
}

static inline void free_batch(const Batch *batch) {
    free(batch->tokens);
    free(batch->targets);
    free(batch->weights);
    free(batch->starts);
}

// The validation tokens are exactly these.
static inline void assert_val_tokens(const DataOptions *options, const int32_t *ids,
                                     int64_t count) {
    Dataset *dataset = open_dataset(options);
    ck_assert_int_eq(dataset_facts(dataset)->val_tokens, count);
    const Batch batch = new_batch(dataset_facts(dataset)->val_windows, options->length);
    ASSERT_OK(dataset_val_batch(dataset, 0, &batch));
    ck_assert(memcmp(batch.tokens, ids, (size_t)(count - 1) * sizeof *ids) == 0);
    ck_assert(memcmp(batch.targets, ids + 1, (size_t)(count - 1) * sizeof *ids) == 0);
    free_batch(&batch);
    dataset_close(dataset);
}
