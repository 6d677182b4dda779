// Users' text inside HTML or SVG.
#pragma once

#include "base/text.h"

#include <stdio.h>

// Writes any bytes so that they read as text, in an element or in a quoted attribute. Control
// characters and bytes that are not UTF-8, which XML forbids, become U+FFFD.
void markup_text(FILE *out, Text text);

static inline void markup_string(FILE *out, const char *string) {
    markup_text(out, text_of(string));
}
