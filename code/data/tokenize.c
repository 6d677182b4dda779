#include "data/tokenize.h"

#include "base/log.h"
#include "base/memory.h"

typedef struct {
    Encoder *encoder;
    TokenList tokens;
    int64_t *ends; // where in `tokens` documents end
    int64_t end_count, end_capacity;
    int64_t documents, bytes;
    char padding[64]; // keeps the workers' counts in different cache lines
} Share;

typedef struct {
    DocumentJoiner *joiner;   // NULL for examples
    const ChatLayout *layout; // NULL unless the lines are examples
    const TokenSink *sink;
    Share *shares; // [workers]
    TokenizeTotals *totals;
} Job;

static Status encode(void *context, int worker, Text text, DocumentPart part) {
    const Job *job = context;
    Share *share = &job->shares[worker];
    share->documents += part.ends;
    share->bytes += (int64_t)text.size;
    TRY(encoder_encode_part(share->encoder, text, part.continues, &share->tokens));
    if (part.ends) {
        TRY(RESERVE(&share->ends, &share->end_capacity, share->end_count + 1));
        share->ends[share->end_count++] = share->tokens.count;
    }
    return STATUS_OK;
}

static Status encode_example(void *context, int worker, const json_t *line) {
    const Job *job = context;
    Share *share = &job->shares[worker];
    share->documents++;
    return chat_encode(job->layout, share->encoder, line, &share->tokens);
}

static Status pass_on(const Job *job, TokenList *tokens) {
    const int64_t count = tokens->count;
    tokens->count = 0;
    job->totals->tokens += count;
    return count > 0 ? job->sink->take(job->sink->context, tokens->ids, count) : STATUS_OK;
}

// Only here, in the order of the input, is it known which parts of a text begin a document.
static Status join(DocumentJoiner *joiner, Share *share) {
    const TokenList *tokens = &share->tokens;
    for (int64_t i = 0, first = 0; i < share->end_count || first < tokens->count; i++) {
        const int64_t end = i < share->end_count ? share->ends[i] : tokens->count;
        const int32_t *ids = end > first ? tokens->ids + first : NULL;
        TRY(joiner_add(joiner, ids, end - first, i < share->end_count));
        first = end;
    }
    share->tokens.count = share->end_count = 0;
    return STATUS_OK;
}

static Status commit(void *context, int worker) {
    const Job *job = context;
    Share *share = &job->shares[worker];
    if (job->joiner == NULL) {
        return pass_on(job, &share->tokens);
    }
    TRY(join(job->joiner, share));
    return pass_on(job, &job->joiner->stream);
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
        free(share->ends);
    }
    free(job.shares);
    if (status == STATUS_OK && skipped > 0) {
        log_line("left out %s of text for which %s has no tokens",
                 readable_bytes((size_t)skipped).text, tokenizer_name(documents->tokenizer));
    }
    return status;
}

Status documents_tokenize(const Documents *documents, Edges edges, const TokenSink *sink,
                          TokenizeTotals *totals) {
    DocumentJoiner joiner = joiner_start(documents->tokenizer, edges);
    const Status status = run(documents, (Job){.joiner = &joiner, .sink = sink, .totals = totals});
    free(joiner.stream.ids);
    return status;
}

Status examples_tokenize(const Documents *documents, const ChatLayout *layout,
                         const TokenSink *sink, TokenizeTotals *totals) {
    return run(documents, (Job){.layout = layout, .sink = sink, .totals = totals});
}
