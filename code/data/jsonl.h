// JSONL: an object on each line.
#pragma once

#include "data/row_form.h"

typedef struct {
    void *context;
    Status (*take)(void *context, json_t *object);
} LineSink;

// Passes on each line that is not blank. `name` and `first_line` place the lines in their file, and
// every error, the sink's too, starts with that place.
Status jsonl_read(Text lines, const char *name, int64_t first_line, const LineSink *sink);

Status jsonl_first_kind(Text lines, const RowFields *fields, LineKind *kind);

// Whether the first line is of a known kind, or the first two are objects.
Status starts_like_jsonl(Text start, const RowFields *fields, bool *alike);
