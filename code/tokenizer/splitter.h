// Finds the added tokens in a text, and cuts what lies between them into words, which BPE then
// encodes one by one. A run of bytes that are not UTF-8 is a word of its own.
#pragma once

#include "tokenizer/added.h"

#define GPT2_PATTERN                                                                               \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define LLAMA3_PATTERN                                                                             \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1,3}|"                      \
    " ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define DIGIT_PATTERN "\\p{N}"
#define NUMBER_PATTERN "\\p{N}+"

typedef struct Splitter Splitter;

Status splitter_create(Splitter **splitter);
void splitter_destroy(Splitter *splitter); // accepts NULL

// Tokens that are not `normalized` are looked for first.
Status splitter_add_token(Splitter *splitter, Text content, AddedToken token, bool normalized);

// Each step works on the pieces that the one before left. A pattern's matches, and the gaps between
// them, become pieces; the other step puts a space before each piece that starts without one.
Status splitter_add_pattern(Splitter *splitter, const char *pattern);
Status splitter_add_prefix_space(Splitter *splitter);

uint64_t splitter_fingerprint(const Splitter *splitter);
int32_t splitter_added_token(const Splitter *splitter, Text content); // or NO_TOKEN

// Whether its steps are exactly these patterns, which end with NULL.
bool splitter_has_patterns(const Splitter *splitter, const char *const *patterns);

typedef struct {
    void *context;
    Status (*word)(void *context, Text word); // never empty
    Status (*token)(void *context, int32_t id);
} PieceSink;

Status splitter_split(const Splitter *splitter, Text text, const PieceSink *sink);

// A place after `from` where a long text can be cut without changing its pieces, whatever follows
// `text`; or 0 if none is known.
Status splitter_find_cut(const Splitter *splitter, Text text, size_t from, size_t *cut);
