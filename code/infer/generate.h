// Continues a text, a token at a time.
#pragma once

#include "data/tokenizer.h"
#include "gpt/model.h"
#include "infer/sample.h"

typedef struct {
    const Tokenizer *tokenizer;
    int64_t vocab;      // the model's
    int32_t stop_token; // ends the text, and is no part of it; or NO_TOKEN

    Sampling sampling;
    uint64_t seed;
    int64_t most_tokens;

    // Takes each new piece of text, which is well-formed UTF-8.
    Status (*emit)(void *listener, Text text);
    void *listener;
} Generation;

// Of each part of the work, in tokens per second; NaN if there was none.
typedef struct {
    double prompt, decode;
} GenerationSpeed;

// Appends the ids that a model is to read for this prompt: at least one.
Status generation_encode(const Generation *generation, const char *prompt, TokenList *tokens);

// Appends to the prompt in `tokens`. The model must be planned with a context; what it has read
// before is forgotten. Ends early if a signal asks to stop.
Status generate(Model *model, const Generation *generation, TokenList *tokens,
                GenerationSpeed *speed);
