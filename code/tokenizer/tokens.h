// Token ids in memory, and packed as they are in files: unsigned, little-endian, 1, 2 or 4 bytes.
#pragma once

#include "base/text.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read as they lie in memory");

enum {
    NO_TOKEN = -1,
    MAX_VOCAB = 1 << 24,
};

// Marks that lie above the id, in the tokens of documents and examples.
enum {
    TOKEN_ID_MASK = MAX_VOCAB - 1,
    TOKEN_IS_FIRST = MAX_VOCAB, // it attends to nothing before it
    TOKEN_IS_ANSWER = 2 * MAX_VOCAB,
    TOKEN_IS_APPENDED = 4 * MAX_VOCAB, // an end token that only parts a document from the next
};

// The tokens before or after every text.
enum { MOST_AFFIX_TOKENS = 8 };

typedef struct {
    int32_t ids[MOST_AFFIX_TOKENS];
    int count;
} Affix;

// The ids at which generation stops. A model may list half of this many.
enum { MOST_END_TOKENS = 128 };

typedef struct {
    int32_t ids[MOST_END_TOKENS];
    int count;
} EndTokens;

bool end_tokens_have(const EndTokens *ends, int64_t id);

// Adds an id, unless it is NO_TOKEN or already there, or there is no room.
void end_tokens_add(EndTokens *ends, int64_t id);

// A growing array. Start from {0}, and free `ids`.
typedef struct {
    int32_t *ids;
    int64_t count, capacity;
} TokenList;

Status tokens_append(TokenList *tokens, const int32_t *ids, int64_t count);

// The fewest bytes that hold every id of a vocabulary.
int packed_token_bytes(int64_t vocab);

// Appends the ids without their marks.
Status tokens_pack(const int32_t *ids, int64_t count, int token_bytes, Buffer *packed);
void tokens_unpack(const char *packed, int64_t count, int token_bytes, int32_t *ids);
