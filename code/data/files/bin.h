// Token files made elsewhere: those of llm.c, and headerless ones such as nanoGPT's.
#pragma once

#include "base/text.h"
#include "data/files/inputs.h"

// A kind of llm.c file, each of which belongs to one tokenizer.
typedef struct {
    int32_t magic, version;
    int token_bytes;
    int32_t vocab, document_token;
} LlmcFormat;

bool starts_like_llmc(Text start);

// NULL for a file without a header.
Status bin_format(const Input *input, const LlmcFormat **format);

typedef struct {
    int64_t offset; // of the first token, in bytes
    int64_t tokens;
    int token_bytes;
} BinLayout;

// A headerless file has `token_bits` to a token, or if that is 0, as many as `vocab` needs.
Status bin_layout(const Input *input, int64_t token_bits, int64_t vocab, BinLayout *layout);
