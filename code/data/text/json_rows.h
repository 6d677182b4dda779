// Rewrites a JSON array of objects, or objects that each span many lines, as JSONL. It only finds
// where the objects end, and leaves their syntax to whoever parses the lines.
#pragma once

#include "base/text.h"

// Set the name, and leave the rest zero.
typedef struct {
    const char *name;
    int64_t rows;  // that have ended
    int64_t depth; // of brackets within the row
    bool in_array, in_string, after_backslash;
} JsonRows;

// Appends what the next part of the file gives. The `last` may be empty.
Status json_rows_convert(JsonRows *state, Text part, bool last, Buffer *lines);
