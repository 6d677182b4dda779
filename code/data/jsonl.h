// JSONL: an object on each line.
#pragma once

#include "data/text.h"

#include <jansson.h>

typedef struct {
    void *context;
    Status (*take)(void *context, json_t *object);
} LineSink;

// Passes on each line that is not blank. `name` and `first_line` place the lines in their file, and
// every error, the sink's too, starts with that place.
Status jsonl_read(Text lines, const char *name, int64_t first_line, const LineSink *sink);

// The text in a line's field, borrowed from the object.
Status jsonl_text(json_t *object, const char *field, Text *text);

typedef enum {
    LINE_OTHER,
    LINE_DOCUMENT,     // has text in the field
    LINE_CONVERSATION, // has `messages`, or a list of them as `prompt` and `completion`
    LINE_COMPLETION,   // has text as `prompt` and `completion`
} LineKind;

static inline bool is_example(LineKind kind) {
    return kind == LINE_CONVERSATION || kind == LINE_COMPLETION;
}

Status jsonl_first_kind(Text lines, const char *field, LineKind *kind);

// Whether the first line is of a known kind, or the first two are objects.
Status starts_like_jsonl(Text start, const char *field, bool *alike);
