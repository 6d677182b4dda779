#include "report/markup.h"

static bool is_printable(uint32_t code) {
    const bool control = code < ' ' || (code >= 0x7f && code < 0xa0);
    return code == '\n' || code == '\t' || !(control || code == 0xfffe || code == 0xffff);
}

void markup_text(FILE *out, Text text) {
    for (size_t at = 0; at < text.size;) {
        uint32_t code = 0;
        const size_t size = utf8_decode(text_slice(text, at, text.size), &code);
        if (size == 0 || !is_printable(code)) {
            fputs("\xef\xbf\xbd", out);
        } else if (size == 1 && strchr("<>&\"'", (int)code) != NULL) {
            fprintf(out, "&#%u;", code);
        } else {
            fwrite(text.bytes + at, 1, size, out);
        }
        at += size > 0 ? size : 1;
    }
}
