// Continues a text, a token at a time.
#pragma once

#include "gpt/model.h"
#include "infer/sample.h"
#include "tokenizer/tokenizer.h"

typedef struct {
    const Tokenizer *tokenizer;
    int64_t vocab;     // the model's
    int32_t separator; // between documents; or NO_TOKEN
    EndTokens ends;    // each ends the text, and is no part of it

    Sampling sampling;
    uint64_t seed;
    int64_t most_tokens;
    // 0 for a model with a context. Any other can serve too, slowly, by reading the latest tokens
    // again for each new one: this is then its plan's length.
    int64_t reread;

    // Takes each new piece of text, which is well-formed UTF-8. It may set `*enough` to stop.
    Status (*emit)(void *listener, Text text, bool *enough);
    void *listener;
} Generation;

// Of each part of the work, in tokens per second; NaN if there was none.
typedef struct {
    double prompt, decode;
} GenerationSpeed;

// Appends the ids that a model is to read for this prompt: at least one.
Status generation_encode(const Generation *generation, const char *prompt, TokenList *tokens);

// Appends to the prompt in `tokens`. The model must be planned with a context, unless `reread` is
// set; what it has read before is forgotten.
Status generate(Model *model, const Generation *generation, TokenList *tokens,
                GenerationSpeed *speed);
