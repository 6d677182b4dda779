// What kind of file holds the documents.
#pragma once

#include "base/text.h"

typedef enum {
    CONTAINER_TEXT, // one document; all others hold rows
    CONTAINER_JSONL,
    CONTAINER_JSON, // an array, or objects that span lines
    CONTAINER_CSV,  // with any delimiter
    CONTAINER_PARQUET,
} Container;

// By the name alone, less a suffix such as ".gz". Text if it says nothing.
Container container_named(const char *path);

// By the name, and where that leaves it open, by how the text starts.
Container container_of(const char *path, Text start);
