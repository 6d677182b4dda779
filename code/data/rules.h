// What a tokenizer.json says, in the form that encoding and decoding need.
#pragma once

#include "data/bpe.h"
#include "data/splitter.h"

typedef struct {
    size_t start, size;
} TokenPlace;

// Start from {0}.
typedef struct {
    Splitter *splitter;
    Bpe bpe;
    int32_t end_of_text; // or NO_TOKEN
    int64_t vocab, capacity;
    TokenPlace *places; // [vocab], in `token_bytes`
    Buffer token_bytes;
} Rules;

// Free the rules even if this fails.
Status rules_parse(Text json, Rules *rules);
void rules_free(Rules *rules);
