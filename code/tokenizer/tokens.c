#include "tokenizer/tokens.h"

#include "base/memory.h"

bool end_tokens_have(const EndTokens *ends, int64_t id) {
    bool found = false;
    for (int i = 0; i < ends->count; i++) {
        found |= ends->ids[i] == id;
    }
    return found;
}

void end_tokens_add(EndTokens *ends, int64_t id) {
    if (id >= 0 && id < MAX_VOCAB && ends->count < MOST_END_TOKENS && !end_tokens_have(ends, id)) {
        ends->ids[ends->count++] = (int32_t)id;
    }
}

Status tokens_append(TokenList *tokens, const int32_t *ids, int64_t count) {
    if (tokens->count + count > tokens->capacity) {
        TRY(RESERVE(&tokens->ids, &tokens->capacity, tokens->count + count));
    }
    for (int64_t i = 0; i < count; i++) {
        tokens->ids[tokens->count++] = ids[i];
    }
    return STATUS_OK;
}

int packed_token_bytes(int64_t vocab) {
    if (vocab <= 1 << 8) {
        return 1;
    }
    return vocab <= 1 << 16 ? 2 : 4;
}

Status tokens_pack(const int32_t *ids, int64_t count, int token_bytes, Buffer *packed) {
    const size_t size = (size_t)(count * token_bytes);
    TRY(buffer_reserve(packed, size));
    char *out = packed->bytes + packed->size;
    packed->size += size;
    if (token_bytes == 1) {
        for (int64_t i = 0; i < count; i++) {
            out[i] = (char)ids[i];
        }
    } else if (token_bytes == 2) {
        for (int64_t i = 0; i < count; i++) {
            const uint16_t id = (uint16_t)ids[i];
            memcpy(out + 2 * i, &id, sizeof id);
        }
    } else {
        for (int64_t i = 0; i < count; i++) {
            const int32_t id = ids[i] & TOKEN_ID_MASK;
            memcpy(out + 4 * i, &id, sizeof id);
        }
    }
    return STATUS_OK;
}

void tokens_unpack(const char *packed, int64_t count, int token_bytes, int32_t *ids) {
    if (token_bytes == 1) {
        for (int64_t i = 0; i < count; i++) {
            ids[i] = (uint8_t)packed[i];
        }
    } else if (token_bytes == 2) {
        for (int64_t i = 0; i < count; i++) {
            uint16_t id;
            memcpy(&id, packed + 2 * i, sizeof id);
            ids[i] = id;
        }
    } else {
        memcpy(ids, packed, (size_t)count * sizeof *ids);
    }
}
