// Tokenizes documents on all threads.
#pragma once

#include "data/edges.h"
#include "data/text/documents.h"
#include "tokenizer/chat/chat.h"

typedef struct {
    void *context;
    Status (*take)(void *context, const int32_t *ids, int64_t count);
} TokenSink;

typedef struct {
    int64_t documents, tokens;
    int64_t bytes; // of text
} TokenizeTotals;

// Passes on the marked tokens of the documents, in order.
Status documents_tokenize(const Documents *documents, Edges edges, const TokenSink *sink,
                          TokenizeTotals *totals);

// Passes on the marked tokens of whole examples, in order.
Status examples_tokenize(const Documents *documents, const ChatLayout *layout,
                         const TokenSink *sink, TokenizeTotals *totals);
