// Turns a stream of arbitrary bytes into well-formed UTF-8.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

// The size of the byte-order mark that starts a text; 0 if there is none.
static inline size_t utf8_mark_size(const char *bytes, size_t size) {
    return size >= 3 && memcmp(bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

// How many of the bytes can be shown now: all but a last character that is still incomplete.
size_t utf8_complete_prefix(const char *bytes, size_t size);

// Copies the bytes with U+FFFD for each ill-formed run, as Unicode recommends. The copy is
// terminated, and the caller frees it.
Status utf8_mend(const char *bytes, size_t size, char **text, size_t *text_size);
