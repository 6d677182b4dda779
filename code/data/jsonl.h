// Documents in JSONL: an object on each line, with the text in one of its fields.
#pragma once

#include "data/text.h"

typedef struct {
    void *context;
    Status (*take)(void *context, Text document);
} LineSink;

// Passes on the text of each line, leaving out blank lines and empty texts. `name` and `first_line`
// place the lines in their file, for messages.
Status jsonl_read(Text lines, const char *field, const char *name, int64_t first_line,
                  const LineSink *sink);

// Whether the first line is an object with that field.
bool starts_like_jsonl(Text start, const char *field);
