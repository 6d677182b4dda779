#include "base/utf8.h"

#include "base/memory.h"
#include "base/text.h"

static const char REPLACEMENT[] = "\xef\xbf\xbd";

// Whether one to three bytes start a longer character. If any bytes can finish it, then the lowest
// or the highest continuation byte can.
static bool is_unfinished(const char *bytes, size_t size) {
    char lowest[] = "\x80\x80\x80\x80";
    char highest[] = "\xbf\xbf\xbf\xbf";
    uint32_t code_point;
    return utf8_decode((Text){memcpy(lowest, bytes, size), 4}, &code_point) > size ||
           utf8_decode((Text){memcpy(highest, bytes, size), 4}, &code_point) > size;
}

size_t utf8_complete_prefix(const char *bytes, size_t size) {
    for (size_t tail = 1; tail <= 3 && tail <= size; tail++) {
        if (is_unfinished(bytes + size - tail, tail)) {
            return size - tail;
        }
    }
    return size;
}

Status utf8_mend(const char *bytes, size_t size, char **text, size_t *text_size) {
    TRY(ALLOCATE(text, (int64_t)(size * strlen(REPLACEMENT) + 1)));
    *text_size = 0;
    for (size_t at = 0; at < size;) {
        uint32_t code_point;
        const size_t whole = utf8_decode((Text){bytes + at, size - at}, &code_point);
        size_t run = whole > 0 ? whole : 1;
        while (whole == 0 && run < 3 && at + run < size && is_unfinished(bytes + at, run + 1)) {
            run++;
        }
        const size_t length = whole > 0 ? run : strlen(REPLACEMENT);
        memcpy(*text + *text_size, whole > 0 ? bytes + at : REPLACEMENT, length);
        *text_size += length;
        at += run;
    }
    return STATUS_OK;
}
