// How a model uses its tokenizer: what Hugging Face keeps in tokenizer_config.json.
#pragma once

#include "data/tokens.h"

#define TOKENIZER_CONFIG "tokenizer_config.json"

typedef struct {
    int32_t start, end, pad;   // or NO_TOKEN; `end` ends an answer, and by default is end of text
    bool adds_start;           // a prompt is to begin with `start`
    const char *chat_template; // Jinja; or NULL
} TokenizerUsage;

struct Rules;

// Start from {0}.
typedef struct {
    TokenizerUsage usage;
    char *chat_template;
    char *json; // all of `usage`; NULL if it follows from the tokenizer.json alone
} UsageRecord;

// Empty `config` and `chat_template` stand for absent files. The latter overrules the former's.
// Free the record even if this fails.
Status usage_parse(const struct Rules *rules, Text config, Text chat_template, UsageRecord *record);
void usage_free(UsageRecord *record);

// The tokenizer_config.json that says this, which the caller frees.
Status usage_json(const struct Rules *rules, const TokenizerUsage *usage, char **json);
