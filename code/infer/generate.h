// Continues a sequence of tokens. Each new token runs the model over the recent context again.
#pragma once

#include "data/tokenizer.h"
#include "gpt/model.h"
#include "infer/sample.h"

typedef struct {
    Sampling sampling;
    uint64_t seed;
    int64_t most_tokens;
    int64_t context;    // how many of the latest tokens the model sees; within its plan's length
    int64_t vocab;      // the model's
    int32_t stop_token; // ends the text, and is no part of it; or NO_TOKEN
    const Tokenizer *tokenizer;

    // Takes each new piece of text, which is well-formed UTF-8.
    Status (*emit)(void *listener, Text text);
    void *listener;
} Generation;

// Appends to `tokens`, which must not be empty. Ends early if a signal asks to stop.
Status generate(Model *model, const Generation *generation, TokenList *tokens);
