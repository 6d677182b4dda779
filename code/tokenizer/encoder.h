// Encodes many texts faster than tokenizer_encode, by remembering the ids of words.
#pragma once

#include "tokenizer/tokenizer.h"

typedef struct Encoder Encoder; // each thread needs its own

Status encoder_create(const Tokenizer *tokenizer, Encoder **encoder);
void encoder_destroy(Encoder *encoder); // accepts NULL
Status encoder_encode(Encoder *encoder, Text text, TokenList *tokens);

// The same for a part of a text. If it `continues` one, no mark of a space is put before it.
Status encoder_encode_part(Encoder *encoder, Text text, bool continues, TokenList *tokens);

// Some vocabularies lack a few bytes. Those are left out, as Hugging Face does, and counted here.
int64_t encoder_skipped_bytes(const Encoder *encoder);
