// The edges of documents. A document is what transformers' tokenizer(text) gives, and then the end
// token; a token that the text already has in its place is not doubled.
#pragma once

#include "tokenizer/tokenizer.h"

typedef enum {
    EDGES_ROWS,           // a document is a row or a file, whatever it holds
    EDGES_ROWS_AND_TOKEN, // attention is also cut wherever the end token occurs
    EDGES_TOKEN,          // as in token files: bare texts, with a separator that always cuts
} EdgeRule;

typedef struct {
    EdgeRule rule;
    int32_t end; // or NO_TOKEN
} Edges;

// `chosen` is the user's end token, or NO_TOKEN. `tokenizer` may be NULL.
Edges edges_choose(const Tokenizer *tokenizer, bool only_token, int32_t chosen);

// Gives each occurrence of `token` the mark TOKEN_IS_FIRST.
void edges_mark(int32_t token, int32_t *ids, int64_t count);

// Appends the ids of a text, after the start token if the tokenizer adds one.
Status edges_encode_prompt(const Tokenizer *tokenizer, Text text, TokenList *tokens);

// Turns the bare ids of documents into one stream. TOKEN_IS_FIRST marks where attention is cut: at
// a start token, or else at the end token before a document, or else at its first token.
typedef struct {
    Edges edges;
    Affix prefix, suffix;
    bool in_document;
    TokenList stream; // the caller may empty it between calls
} DocumentJoiner;

DocumentJoiner joiner_start(const Tokenizer *tokenizer, Edges edges); // free `stream.ids`

// A document may come in parts.
Status joiner_add(DocumentJoiner *joiner, const int32_t *ids, int64_t count, bool ends_document);
