#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "cli/document_flags.h"
#include "data/shard_writer.h"
#include "data/tokenize.h"

enum { TOKENIZER, OUT, FIELD, DOCUMENT_TOKEN, SHARD_TOKENS, THREADS };

static Status list_ids(void *ids, const int32_t *more, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (json_array_append_new(ids, json_integer(more[i])) != 0) {
            return FAILED("out of memory");
        }
    }
    return STATUS_OK;
}

// The ids as training sees them, with the document token only between documents.
static Status give_ids(Invocation *call, const Documents *documents, int32_t document_token) {
    json_t *ids = json_array();
    TokenizeTotals totals;
    const Status status =
        documents_tokenize(documents, document_token, &(TokenSink){ids, list_ids}, &totals);
    if (status != STATUS_OK) {
        json_decref(ids);
        return status;
    }
    if (document_token != NO_TOKEN && totals.tokens > 0) {
        json_array_remove(ids, (size_t)totals.tokens - 1);
    }
    return result_set(call, "ids", ids);
}

static Status write_ids(void *writer, const int32_t *ids, int64_t count) {
    return shard_writer_add(writer, ids, count);
}

static Status write_shards(Invocation *call, const Documents *documents, int32_t document_token) {
    const ShardPlan plan = {call->flags[OUT].text, documents->tokenizer, document_token,
                            call->flags[SHARD_TOKENS].count};
    const double started = clock_seconds();
    ShardWriter *writer;
    TRY(shard_writer_open(&plan, &writer));
    TokenizeTotals read = {0};
    ShardTotals written;
    const Status status =
        documents_tokenize(documents, document_token, &(TokenSink){writer, write_ids}, &read);
    TRY(shard_writer_close(writer, status, &written));
    const double seconds = clock_seconds() - started;
    log_line(
        "%s: %lld tokens in %lld shard(s) of %s in all, from %lld document(s) of %s, in %.1f s",
        plan.folder, (long long)read.tokens, (long long)written.shards,
        readable_bytes((size_t)written.bytes).text, (long long)read.documents,
        readable_bytes((size_t)read.bytes).text, seconds);
    TRY(result_count(call, "tokens", read.tokens));
    TRY(result_count(call, "documents", read.documents));
    TRY(result_count(call, "shards", written.shards));
    return result_number(call, "seconds", seconds);
}

static Status tokenize(Invocation *call, const InputList *inputs, const Tokenizer *tokenizer) {
    const FlagValue *flags = call->flags;
    const int64_t token = flags[DOCUMENT_TOKEN].given ? flags[DOCUMENT_TOKEN].count
                                                      : tokenizer_end_of_text(tokenizer);
    if (token >= tokenizer_vocab(tokenizer)) {
        return BAD_INPUT("--document-token %lld is outside the vocabulary of %lld",
                         (long long)token, (long long)tokenizer_vocab(tokenizer));
    }
    const Documents documents = {inputs->items, inputs->count, flags[FIELD].text, tokenizer,
                                 (int)flags[THREADS].count};
    return flags[OUT].given ? write_shards(call, &documents, (int32_t)token)
                            : give_ids(call, &documents, (int32_t)token);
}

static Status run(Invocation *call) {
    if (!call->flags[OUT].given && !call->json) {
        return BAD_INPUT("give --out DIR to write shards, or --json to print the ids");
    }
    Tokenizer *tokenizer;
    TRY(tokenizer_open(call->flags[TOKENIZER].text, &tokenizer));
    InputList inputs = {0};
    Status status = inputs_find((Paths){call->operands, call->operand_count}, true, &inputs);
    if (status == STATUS_OK) {
        status = tokenize(call, &inputs, tokenizer);
    }
    inputs_free(&inputs);
    tokenizer_destroy(tokenizer);
    return status;
}

const Command tokenize_command = {
    .name = "tokenize",
    .summary = "Turn text into token shards, or print its ids",
    .usage = "INPUT...",
    .description =
        "Writes compressed shards into a folder, which data.train can then name. With --json and\n"
        "no --out, prints the ids instead.\n\n" INPUT_HELP,
    .least_operands = 1,
    .most_operands = ANY_NUMBER,
    .flags =
        {
            [TOKENIZER] = {"tokenizer", FLAG_TEXT, "T", "bytes, a tokenizer.json or its folder",
                           .required = true},
            [OUT] = {"out", FLAG_TEXT, "DIR", .help = "the folder for the shards"},
            [FIELD] = FIELD_FLAG,
            [DOCUMENT_TOKEN] = {"document-token", FLAG_COUNT, "ID",
                                .help = "separates documents, in place of the end-of-text token"},
            [SHARD_TOKENS] = {"shard-tokens", FLAG_COUNT, "N", "tokens in each shard",
                              .fallback = "250M", .range = {1, 1e11}},
            [THREADS] = THREADS_FLAG,
        },
    .run = run,
};
