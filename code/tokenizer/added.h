// Added tokens, such as <|endoftext|>: strings that are one token wherever they occur.
#pragma once

#include "base/table.h"
#include "tokenizer/tokens.h"

typedef struct {
    int32_t id;
    bool strips_left, strips_right; // it takes in the white space on that side
} AddedToken;

// Start from {0}.
typedef struct {
    Table table;
    bool first_bytes[256];
    size_t *sizes; // each size that occurs, largest first
    int64_t size_count, size_capacity;
} AddedTokens;

typedef struct {
    size_t start, end;  // with the white space that it takes in
    size_t content_end; // where the search goes on: as in Hugging Face, tokens count in that space
    int32_t id;
} AddedMatch;

void added_free(AddedTokens *added);
Status added_add(AddedTokens *added, Text content, AddedToken token);

int32_t added_id(const AddedTokens *added, Text content); // or NO_TOKEN

// Finds the leftmost, and then longest, token that starts at or after `from`.
bool added_find(const AddedTokens *added, Text text, size_t from, AddedMatch *match);

// Whether a token may span or end at `place`, which is also so if the text ends too soon to tell.
bool added_may_touch(const AddedTokens *added, Text text, size_t place);
