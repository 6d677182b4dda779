#include "data/text/container.h"

#include "base/size.h"
#include "data/files/inputs.h"
#include "data/files/stream.h"

#include <strings.h>

static const struct {
    const char *suffix;
    Container container;
} NAMES[] = {
    {".jsonl", CONTAINER_JSONL}, {".ndjson", CONTAINER_JSONL}, {".json", CONTAINER_JSON},
    {".csv", CONTAINER_CSV},     {".tsv", CONTAINER_CSV},      {".parquet", CONTAINER_PARQUET},
};

static bool is_named(const char *path, const char *suffix) {
    const size_t length = unpacked_name_length(path);
    return length >= strlen(suffix) &&
           strncasecmp(path + length - strlen(suffix), suffix, strlen(suffix)) == 0;
}

Container container_named(const char *path) {
    for (int64_t i = 0; i < COUNT_OF(NAMES); i++) {
        if (is_named(path, NAMES[i].suffix)) {
            return NAMES[i].container;
        }
    }
    return is_standard_input(path) ? CONTAINER_JSONL : CONTAINER_TEXT;
}

// Whether the text starts with these marks, whatever spaces lie before each.
static bool starts_with_marks(Text text, const char *marks) {
    for (; *marks != '\0'; marks++) {
        text = text_after_spaces(text);
        if (!text_starts_with(text, (Text){marks, 1})) {
            return false;
        }
        text = text_slice(text, 1, text.size);
    }
    return true;
}

// Whether the first line cannot be a whole object, or the lines end in carriage returns.
static bool spans_lines(Text start) {
    const char *newline = memchr(start.bytes, '\n', start.size);
    if (newline == NULL) {
        return memchr(start.bytes, '\r', start.size) != NULL;
    }
    while (is_ascii_space(*newline)) {
        newline--;
    }
    return *newline == '{' || *newline == '[' || *newline == ',';
}

Container container_of(const char *path, Text start) {
    const Container named = container_named(path);
    if (named == CONTAINER_CSV || is_named(path, ".txt")) {
        return named;
    }
    start = text_after_spaces(start);
    if (starts_with_marks(start, named == CONTAINER_TEXT ? "[{\"" : "[")) {
        return CONTAINER_JSON;
    }
    if (named != CONTAINER_TEXT) {
        return spans_lines(start) ? CONTAINER_JSON : CONTAINER_JSONL;
    }
    return starts_with_marks(start, "{\"") && !spans_lines(start) ? CONTAINER_JSONL
                                                                  : CONTAINER_TEXT;
}
