// Writes a stream of tokens into a folder of shards. Until the last is whole, the folder holds a
// mark that makes every reader refuse it.
#pragma once

#include "tokenizer/tokenizer.h"

typedef struct {
    const char *folder; // new, empty, or left by an interrupted writer
    const Tokenizer *tokenizer;
    int32_t document_token;
    int64_t shard_tokens; // in every shard but the last
} ShardPlan;

typedef struct {
    int64_t shards, bytes;
} ShardTotals;

typedef struct ShardWriter ShardWriter;

Status shard_writer_open(const ShardPlan *plan, ShardWriter **writer);
Status shard_writer_add(ShardWriter *writer, const int32_t *ids, int64_t count); // with marks

// Finishes the shards if `status`, the outcome of the work so far, is STATUS_OK, and removes them
// otherwise. Frees the writer, and returns the first failure.
Status shard_writer_close(ShardWriter *writer, Status status, ShardTotals *totals);
