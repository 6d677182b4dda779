#include "data/tokenize.h"

#include "base/log.h"
#include "base/memory.h"

typedef struct {
    Encoder *encoder;
    TokenList tokens;
    int64_t documents, bytes;
    char padding[64]; // keeps the workers' counts in different cache lines
} Share;

typedef struct {
    int32_t document_token;
    const ChatLayout *layout; // NULL unless the lines are examples
    const TokenSink *sink;
    Share *shares; // [workers]
    TokenizeTotals *totals;
} Job;

static Status encode(void *context, int worker, Text text, bool ends_document) {
    const Job *job = context;
    Share *share = &job->shares[worker];
    share->documents += ends_document;
    share->bytes += (int64_t)text.size;
    TRY(encoder_encode(share->encoder, text, &share->tokens));
    return tokens_append(&share->tokens, &job->document_token,
                         ends_document && job->document_token != NO_TOKEN);
}

static Status encode_example(void *context, int worker, const json_t *line) {
    const Job *job = context;
    Share *share = &job->shares[worker];
    share->documents++;
    return chat_encode(job->layout, share->encoder, line, &share->tokens);
}

static Status commit(void *context, int worker) {
    const Job *job = context;
    TokenList *tokens = &job->shares[worker].tokens;
    const int64_t count = tokens->count;
    tokens->count = 0;
    job->totals->tokens += count;
    return count > 0 ? job->sink->take(job->sink->context, tokens->ids, count) : STATUS_OK;
}

static Status run(const Documents *documents, Job job) {
    const int workers = documents_workers(documents);
    TokenizeTotals *totals = job.totals;
    *totals = (TokenizeTotals){0};
    TRY(ALLOCATE(&job.shares, workers));
    Status status = STATUS_OK;
    for (int i = 0; i < workers && status == STATUS_OK; i++) {
        status = encoder_create(documents->tokenizer, &job.shares[i].encoder);
    }
    if (status == STATUS_OK) {
        const DocumentSink sink = {&job, encode, commit,
                                   job.layout != NULL ? encode_example : NULL};
        status = documents_read(documents, &sink);
    }
    int64_t skipped = 0;
    for (Share *share = job.shares; share < job.shares + workers; share++) {
        totals->documents += share->documents;
        totals->bytes += share->bytes;
        skipped += share->encoder != NULL ? encoder_skipped_bytes(share->encoder) : 0;
        encoder_destroy(share->encoder);
        free(share->tokens.ids);
    }
    free(job.shares);
    if (status == STATUS_OK && skipped > 0) {
        log_line("left out %s of text for which %s has no tokens",
                 readable_bytes((size_t)skipped).text, tokenizer_name(documents->tokenizer));
    }
    return status;
}

Status documents_tokenize(const Documents *documents, int32_t document_token, const TokenSink *sink,
                          TokenizeTotals *totals) {
    return run(documents, (Job){.document_token = document_token, .sink = sink, .totals = totals});
}

Status examples_tokenize(const Documents *documents, const ChatLayout *layout,
                         const TokenSink *sink, TokenizeTotals *totals) {
    return run(documents, (Job){.layout = layout, .sink = sink, .totals = totals});
}
