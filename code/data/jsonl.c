#include "data/jsonl.h"

#include <jansson.h>
#include <stdio.h>

// Other fields may hold integers of any size, such as 64-bit hashes.
static json_t *parse(Text line, json_error_t *error) {
    return json_loadb(line.bytes, line.size, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, error);
}

// Takes the first line off the text. A byte-order mark may start any line of files joined by `cat`.
static Text take_line(Text *lines) {
    const char *newline = memchr(lines->bytes, '\n', lines->size);
    const size_t size = newline != NULL ? (size_t)(newline - lines->bytes) : lines->size;
    const Text line = text_slice(*lines, 0, size);
    *lines = text_slice(*lines, size + (newline != NULL), lines->size);
    return text_without_byte_order_mark(line);
}

static bool is_blank(Text line) {
    for (size_t i = 0; i < line.size; i++) {
        if (line.bytes[i] != ' ' && line.bytes[i] != '\t' && line.bytes[i] != '\r') {
            return false;
        }
    }
    return true;
}

static Status missing_field(json_t *object, const char *field) {
    char keys[200] = "";
    for (void *at = json_object_iter(object); at != NULL; at = json_object_iter_next(object, at)) {
        const size_t used = strlen(keys);
        snprintf(keys + used, sizeof keys - used, "%s%s", used > 0 ? ", " : "",
                 json_object_iter_key(at));
    }
    return BAD_INPUT("there is no field \"%s\" among {%s}; choose one with data.field or --field",
                     field, keys);
}

static Status take_field(json_t *object, const char *field, const LineSink *sink) {
    if (!json_is_object(object)) {
        return BAD_INPUT("the line is a JSON array; each line must be one object");
    }
    const json_t *value = json_object_get(object, field);
    if (value == NULL) {
        return missing_field(object, field);
    }
    if (!json_is_string(value)) {
        return BAD_INPUT("the field \"%s\" is not a string", field);
    }
    const Text document = {json_string_value(value), json_string_length(value)};
    return document.size > 0 ? sink->take(sink->context, document) : STATUS_OK;
}

static Status read_line(Text line, const char *field, const LineSink *sink) {
    json_error_t error;
    json_t *object = parse(line, &error);
    if (object == NULL) {
        return BAD_INPUT("bad JSON at column %d: %s", error.column, error.text);
    }
    const Status status = take_field(object, field, sink);
    json_decref(object);
    return status;
}

Status jsonl_read(Text lines, const char *field, const char *name, int64_t first_line,
                  const LineSink *sink) {
    for (int64_t number = first_line; lines.size > 0; number++) {
        const Text line = take_line(&lines);
        const Status status = is_blank(line) ? STATUS_OK : read_line(line, field, sink);
        if (status != STATUS_OK) {
            error_prefix("%s:%lld", name, (long long)number);
            return status;
        }
    }
    return STATUS_OK;
}

bool starts_like_jsonl(Text start, const char *field) {
    Text line = take_line(&start);
    while (is_blank(line) && start.size > 0) {
        line = take_line(&start);
    }
    json_t *object = parse(line, NULL);
    const bool found = json_is_string(json_object_get(object, field));
    json_decref(object);
    return found;
}
