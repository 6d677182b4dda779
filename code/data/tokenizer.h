// Text to token ids and back: plain bytes, or the byte-level BPE of a Hugging Face tokenizer.json.
// A Tokenizer never changes once open, so threads may share it.
#pragma once

#include "data/usage.h"

// Limits on tokenizer.json, and on each file beside it.
enum { TOKENIZER_MOST_BYTES = 128 << 20, TOKENIZER_MOST_CONFIG_BYTES = 16 << 20 };

typedef struct Tokenizer Tokenizer;

// `name` is "bytes", a tokenizer.json or its folder. Beside a file of that very name, a
// tokenizer_config.json and a chat_template.jinja are read too. A tokenizer that needs something we
// lack is refused, and the error names it.
Status tokenizer_open(const char *name, Tokenizer **tokenizer);

// The contents of those files, each empty if it is absent. With none, the tokenizer is bytes.
typedef struct {
    Text json, config, chat_template;
} TokenizerFiles;

Status tokenizer_parse(TokenizerFiles files, const char *name, Tokenizer **tokenizer);

void tokenizer_destroy(Tokenizer *tokenizer); // accepts NULL

const char *tokenizer_name(const Tokenizer *tokenizer);
int64_t tokenizer_vocab(const Tokenizer *tokenizer);
int32_t tokenizer_end_of_text(const Tokenizer *tokenizer); // or NO_TOKEN

// Equal for tokenizers with the same tokens and rules, however their JSON is laid out.
uint64_t tokenizer_fingerprint(const Tokenizer *tokenizer);

// The tokenizer.json to save beside a model; empty for the byte tokenizer.
Text tokenizer_json(const Tokenizer *tokenizer);

// The bytes that a token stands for, which may be part of a character. Empty for an unknown id.
Text tokenizer_token(const Tokenizer *tokenizer, int32_t id);

// Appends the ids of `text`, which may hold any bytes. Adds no start or end token.
Status tokenizer_encode(const Tokenizer *tokenizer, Text text, TokenList *tokens);

const TokenizerUsage *tokenizer_usage(const Tokenizer *tokenizer);

// The tokenizer_config.json to save beside tokenizer_json; empty if there is nothing to add.
Text tokenizer_config(const Tokenizer *tokenizer);

// A copy that is used in another way.
Status tokenizer_with_usage(const Tokenizer *tokenizer, const TokenizerUsage *usage,
                            Tokenizer **copy);

// How text is split into words, for formats that can only name the way.
typedef enum { SPLIT_NONE, SPLIT_GPT2, SPLIT_SMOLLM2, SPLIT_LLAMA3, SPLIT_OTHER } SplitStyle;

SplitStyle tokenizer_split_style(const Tokenizer *tokenizer); // SPLIT_NONE only for bytes

// The tokens, merges and splitter: data/rules.h.
const struct Rules *tokenizer_rules(const Tokenizer *tokenizer);
