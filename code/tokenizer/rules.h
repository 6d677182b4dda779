// What a tokenizer.json says, in the form that encoding and decoding need.
#pragma once

#include "tokenizer/bpe.h"
#include "tokenizer/splitter.h"

#include <jansson.h>

typedef struct {
    size_t start, size;
} TokenPlace;

// Start from {0}.
typedef struct Rules {
    Splitter *splitter;
    Bpe bpe;
    Table unspelt;              // tokens outside the alphabet, which no merge can reach -> id
    bool splits_special_tokens; // their names are ordinary text; set this before parsing
    bool strips_first_space;    // decoding removes the space that encoding puts before a text
    json_t *added;              // the file's "added_tokens"; or NULL
    int32_t end_of_text;        // by its name; or NO_TOKEN
    Affix prefix, suffix;       // what the post-processor puts around a text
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
bool rules_is_special(const Rules *rules, int32_t id);

// Hugging Face's files name an added token by its text, and any other as the vocabulary spells it.
int32_t rules_named_token(const Rules *rules, Text name);      // or NO_TOKEN
int32_t rules_vocabulary_token(const Rules *rules, Text name); // the same, leaving out added ones
json_t *rules_token_name(const Rules *rules, int32_t id);      // NULL if memory runs out
