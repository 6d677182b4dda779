#include "data/edges.h"

#include <stdlib.h>

Edges edges_choose(const Tokenizer *tokenizer, bool only_token, int32_t chosen) {
    if (chosen != NO_TOKEN || tokenizer == NULL) {
        return (Edges){only_token ? EDGES_TOKEN : EDGES_ROWS_AND_TOKEN, chosen};
    }
    return only_token ? (Edges){EDGES_TOKEN, tokenizer_end_of_text(tokenizer)}
                      : (Edges){EDGES_ROWS, tokenizer_usage(tokenizer)->end};
}

void edges_mark(int32_t token, int32_t *ids, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        ids[i] |= (ids[i] & TOKEN_ID_MASK) == token ? TOKEN_IS_FIRST : 0;
    }
}

// Appends the ids, after the prefix unless they begin with it.
static Status open_text(const Affix *prefix, const int32_t *ids, int64_t count, TokenList *tokens) {
    bool has_prefix = count >= prefix->count;
    for (int i = 0; has_prefix && i < prefix->count; i++) {
        has_prefix = ids[i] == prefix->ids[i];
    }
    TRY(tokens_append(tokens, prefix->ids, has_prefix ? 0 : prefix->count));
    return tokens_append(tokens, ids, count);
}

Status edges_encode_prompt(const Tokenizer *tokenizer, Text text, TokenList *tokens) {
    TokenList bare = {0};
    Status status = tokenizer_encode(tokenizer, text, &bare);
    if (status == STATUS_OK) {
        status = open_text(&tokenizer_usage(tokenizer)->prefix, bare.ids, bare.count, tokens);
    }
    free(bare.ids);
    return status;
}

DocumentJoiner joiner_start(const Tokenizer *tokenizer, Edges edges) {
    const TokenizerUsage *usage = tokenizer_usage(tokenizer);
    if (edges.rule == EDGES_TOKEN) {
        return (DocumentJoiner){.edges = edges};
    }
    // A start token that was chosen to separate documents does so already.
    if (usage->adds_start && edges.end == usage->prefix.ids[0] && edges.end != usage->end) {
        edges.end = NO_TOKEN;
    }
    return (DocumentJoiner){.edges = edges, .prefix = usage->prefix, .suffix = usage->suffix};
}

static bool ends_with(const TokenList *stream, int64_t first, int32_t id) {
    return stream->count > first && (stream->ids[stream->count - 1] & TOKEN_ID_MASK) == id;
}

// What the stream holds from `first` on is of this document.
static Status close_document(DocumentJoiner *joiner, int64_t first) {
    TokenList *stream = &joiner->stream;
    const Affix *suffix = &joiner->suffix;
    const int32_t end = joiner->edges.end;
    if (suffix->count != 1 || !ends_with(stream, first, suffix->ids[0])) {
        TRY(tokens_append(stream, suffix->ids, suffix->count));
    }
    if (end == NO_TOKEN) {
        return STATUS_OK;
    }
    if (joiner->edges.rule == EDGES_TOKEN || !ends_with(stream, first, end)) {
        TRY(tokens_append(stream, &(int32_t){end | TOKEN_IS_APPENDED}, 1));
    }
    stream->ids[stream->count - 1] |= joiner->prefix.count == 0 ? TOKEN_IS_FIRST : 0;
    return STATUS_OK;
}

Status joiner_add(DocumentJoiner *joiner, const int32_t *ids, int64_t count, bool ends_document) {
    TokenList *stream = &joiner->stream;
    const Edges edges = joiner->edges;
    const int64_t first = stream->count;
    const bool begins = !joiner->in_document;
    TRY(open_text(begins ? &joiner->prefix : &(Affix){0}, ids, count, stream));
    const bool cuts_here =
        begins && edges.rule != EDGES_TOKEN && (joiner->prefix.count > 0 || edges.end == NO_TOKEN);
    if (stream->count > first) {
        stream->ids[first] |= cuts_here ? TOKEN_IS_FIRST : 0;
        if (edges.rule != EDGES_ROWS) {
            edges_mark(edges.end, &stream->ids[first], stream->count - first);
        }
    }
    joiner->in_document = !ends_document;
    return ends_document ? close_document(joiner, first) : STATUS_OK;
}
