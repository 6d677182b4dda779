// How tokenizer.json spells bytes: the printable ones of Latin-1 stand for themselves, and the
// other 68 take the characters from U+0100 on, so that a space is "Ġ".
#pragma once

#include "base/text.h"

Status alphabet_spell(Text bytes, Buffer *spelling); // appends

// Writes at most spelling.size bytes. False if some character is not in the alphabet.
bool alphabet_read(Text spelling, char *bytes, size_t *size);
