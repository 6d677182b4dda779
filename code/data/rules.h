// What a tokenizer.json says, in the form that encoding and decoding need.
#pragma once

#include "data/bpe.h"
#include "data/splitter.h"

typedef struct {
    size_t start, size;
} TokenPlace;

// Start from {0}.
typedef struct Rules {
    Splitter *splitter;
    Bpe bpe;
    int32_t end_of_text;  // or NO_TOKEN
    int32_t prefix_token; // what the post-processor puts before a text; or NO_TOKEN
    int64_t vocab, capacity;
    TokenPlace *places; // [vocab], in `token_bytes`
    Buffer token_bytes;
} Rules;

// Free the rules even if this fails.
Status rules_parse(Text json, Rules *rules);
Status rules_of_bytes(Rules *rules); // a token for each byte, and no splitter
void rules_free(Rules *rules);

Text rules_token(const Rules *rules, int32_t id);         // empty for an unknown id
int32_t rules_find_token(const Rules *rules, Text bytes); // or NO_TOKEN
