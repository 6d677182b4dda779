// JSONL: an object on each line. Every container's rows come this way.
#pragma once

#include "data/text/container.h"
#include "tokenizer/chat/row_form.h"

enum { MOST_ROW_BYTES = 256 << 20 };

// Where lines come from. They are the file's own if it is JSONL, and otherwise stand for its rows.
typedef struct {
    const char *name;
    Container container;
    int64_t line;
} Origin;

// Puts the place in front of the current error.
void origin_blame(Origin origin);

typedef struct {
    void *context;
    Status (*take)(void *context, json_t *object);
} LineSink;

// Passes on each line that is not blank. Every error, the sink's too, starts with its place. NaN
// and infinities are read as null, and an integer too large for Jansson as a real.
Status jsonl_read(Text lines, Origin origin, const LineSink *sink);
