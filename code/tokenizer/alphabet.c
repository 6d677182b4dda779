#include "tokenizer/alphabet.h"

#include "base/size.h"

#include <utf8proc.h>

// The runs of bytes that are spelt by other characters.
static const struct {
    uint32_t byte, count, character;
} MOVED[] = {{0x00, 33, 0x100}, {0x7f, 34, 0x121}, {0xad, 1, 0x143}};

static uint32_t character_of(uint32_t byte) {
    for (int64_t i = 0; i < COUNT_OF(MOVED); i++) {
        if (byte - MOVED[i].byte < MOVED[i].count) {
            return MOVED[i].character + byte - MOVED[i].byte;
        }
    }
    return byte;
}

static uint32_t byte_of(uint32_t character) {
    for (int64_t i = 0; i < COUNT_OF(MOVED); i++) {
        if (character - MOVED[i].character < MOVED[i].count) {
            return MOVED[i].byte + character - MOVED[i].character;
        }
    }
    return character & 0xff;
}

Status alphabet_spell(Text bytes, Buffer *spelling) {
    TRY(buffer_reserve(spelling, 2 * bytes.size));
    for (size_t i = 0; i < bytes.size; i++) {
        const int32_t character = (int32_t)character_of((uint8_t)bytes.bytes[i]);
        uint8_t *end = (uint8_t *)spelling->bytes + spelling->size;
        spelling->size += (size_t)utf8proc_encode_char(character, end);
    }
    return STATUS_OK;
}

bool alphabet_read(Text spelling, char *bytes, size_t *size) {
    for (*size = 0; spelling.size > 0; ++*size) {
        uint32_t character;
        const size_t step = utf8_decode(spelling, &character);
        if (step == 0 || character_of(byte_of(character)) != character) {
            return false;
        }
        bytes[*size] = (char)byte_of(character);
        spelling = text_slice(spelling, step, spelling.size);
    }
    return true;
}
