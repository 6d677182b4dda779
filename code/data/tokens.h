// Token ids in memory, and packed as they are in files: unsigned, little-endian, 1, 2 or 4 bytes.
#pragma once

#include "data/text.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files are read as they lie in memory");

enum {
    NO_TOKEN = -1,
    MAX_VOCAB = 1 << 24,
};

// A growing array. Start from {0}, and free `ids`.
typedef struct {
    int32_t *ids;
    int64_t count, capacity;
} TokenList;

Status tokens_append(TokenList *tokens, const int32_t *ids, int64_t count);

// The fewest bytes that hold every id of a vocabulary.
int packed_token_bytes(int64_t vocab);

Status tokens_pack(const int32_t *ids, int64_t count, int token_bytes, Buffer *packed); // appends
void tokens_unpack(const char *packed, int64_t count, int token_bytes, int32_t *ids);
