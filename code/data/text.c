#include "data/text.h"

#include "base/memory.h"
#include "base/size.h"

size_t utf8_decode(Text text, uint32_t *code_point) {
    const uint8_t *bytes = (const uint8_t *)text.bytes;
    if (bytes[0] < 0x80) {
        *code_point = bytes[0];
        return 1;
    }
    const size_t size = utf8_character_size(text.bytes, text.size);
    *code_point = bytes[0] & (0x7fU >> size);
    for (size_t i = 1; i < size; i++) {
        *code_point = *code_point << 6 | (bytes[i] & 0x3fU);
    }
    return size;
}

static bool starts_with_ascii_word(Text text) {
    uint64_t word;
    if (text.size < sizeof word) {
        return false;
    }
    memcpy(&word, text.bytes, sizeof word);
    return (word & 0x8080808080808080U) == 0;
}

size_t utf8_valid_size(Text text) {
    size_t valid = 0;
    size_t step = 1;
    while (valid < text.size && step > 0) {
        const Text rest = text_slice(text, valid, text.size);
        uint32_t code_point;
        step = starts_with_ascii_word(rest) ? sizeof(uint64_t) : utf8_decode(rest, &code_point);
        valid += step;
    }
    return valid;
}

size_t white_space_at(Text text, size_t place) {
    uint32_t c = 0;
    const size_t size = place < text.size ? utf8_decode(text_slice(text, place, text.size), &c) : 0;
    const bool white = (c >= '\t' && c <= '\r') || c == ' ' || c == 0x85 || c == 0xa0 ||
                       c == 0x1680 || (c >= 0x2000 && c <= 0x200a) || c == 0x2028 || c == 0x2029 ||
                       c == 0x202f || c == 0x205f || c == 0x3000;
    return white ? size : 0;
}

Status buffer_reserve(Buffer *buffer, size_t more) {
    const size_t size = size_max(size_add(buffer->size, more), 1);
    return RESERVE(&buffer->bytes, &buffer->capacity, size < INT64_MAX ? (int64_t)size : INT64_MAX);
}

Status buffer_append(Buffer *buffer, Text text) {
    TRY(buffer_reserve(buffer, text.size));
    memcpy(buffer->bytes + buffer->size, text.bytes, text.size);
    buffer->size += text.size;
    return STATUS_OK;
}
