// Keeps a terminal from obeying what a model wrote, a file holds or a name spells.
//
// A control character is shown as \u001b, which leaves JSON meaning the same, and a byte that is
// not UTF-8 as \xff. Tabs and line ends, LF or CR LF, stay as they are.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdio.h>

enum { MOST_ESCAPE_BYTES = 6 }; // that one byte may become

// Writes at most MOST_ESCAPE_BYTES * size bytes to `shown`, without a terminator. Returns how many.
size_t terminal_escape(const char *bytes, size_t size, char *shown);

// Writes the same to a stream, and returns false if that fails.
bool terminal_write(const char *bytes, size_t size, FILE *stream);

// If standard output is a terminal, all that is printed to `stdout` from now on is escaped.
Status terminal_guard_stdout(void);
