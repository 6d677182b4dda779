#include "base/utf8.h"

#include "base/memory.h"

static const char REPLACEMENT[] = "\xef\xbf\xbd";

// The length of the character that starts with this byte; 0 if none does.
static size_t character_length(uint8_t lead) {
    if (lead < 0x80) {
        return 1;
    }
    if (lead < 0xc2 || lead > 0xf4) {
        return 0;
    }
    return (size_t)2 + (lead >= 0xe0) + (lead >= 0xf0);
}

// The second byte's limits rule out overlong forms, surrogates, and values past U+10FFFF.
static bool may_follow(uint8_t lead, size_t place, uint8_t byte) {
    const bool out_of_range = (lead == 0xe0 && byte < 0xa0) || (lead == 0xed && byte > 0x9f) ||
                              (lead == 0xf0 && byte < 0x90) || (lead == 0xf4 && byte > 0x8f);
    return (byte & 0xc0) == 0x80 && !(place == 1 && out_of_range);
}

// How many bytes could belong to the first character; at least one.
static size_t first_run(const char *bytes, size_t size) {
    const uint8_t lead = (uint8_t)bytes[0];
    size_t run = 1;
    while (run < character_length(lead) && run < size &&
           may_follow(lead, run, (uint8_t)bytes[run])) {
        run++;
    }
    return run;
}

size_t utf8_character_size(const char *bytes, size_t size) {
    const size_t run = first_run(bytes, size);
    return run == character_length((uint8_t)bytes[0]) ? run : 0;
}

size_t utf8_complete_prefix(const char *bytes, size_t size) {
    for (size_t tail = 1; tail <= 3 && tail <= size; tail++) {
        const char *start = bytes + size - tail;
        if (character_length((uint8_t)*start) > tail && first_run(start, tail) == tail) {
            return size - tail;
        }
    }
    return size;
}

Status utf8_mend(const char *bytes, size_t size, char **text, size_t *text_size) {
    TRY(ALLOCATE(text, (int64_t)(size * strlen(REPLACEMENT) + 1)));
    *text_size = 0;
    for (size_t at = 0; at < size;) {
        const size_t run = first_run(bytes + at, size - at);
        const bool whole = run == character_length((uint8_t)bytes[at]);
        const size_t length = whole ? run : strlen(REPLACEMENT);
        memcpy(*text + *text_size, whole ? bytes + at : REPLACEMENT, length);
        *text_size += length;
        at += run;
    }
    return STATUS_OK;
}
