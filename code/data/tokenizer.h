// Text to token ids and back: plain bytes, or the byte-level BPE of a Hugging Face tokenizer.json.
// A Tokenizer never changes once open, so threads may share it.
#pragma once

#include "data/text.h"
#include "data/tokens.h"

typedef struct Tokenizer Tokenizer;

// `name` is "bytes", a tokenizer.json or its folder. A tokenizer that needs something we lack is
// refused, and the error names it.
Status tokenizer_open(const char *name, Tokenizer **tokenizer);

// From what tokenizer_json gave; empty text is the byte tokenizer. `name` is for messages.
Status tokenizer_parse(Text json, const char *name, Tokenizer **tokenizer);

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

// Encodes many texts faster, by remembering the ids of words. Each thread needs its own.
typedef struct Encoder Encoder;

Status encoder_create(const Tokenizer *tokenizer, Encoder **encoder);
void encoder_destroy(Encoder *encoder); // accepts NULL
Status encoder_encode(Encoder *encoder, Text text, TokenList *tokens);

// Some vocabularies lack a few bytes. Those are left out, as Hugging Face does, and counted here.
int64_t encoder_skipped_bytes(const Encoder *encoder);

// The tokenizer's rules for finding words; NULL for the byte tokenizer.
const struct Splitter *tokenizer_splitter(const Tokenizer *tokenizer);
