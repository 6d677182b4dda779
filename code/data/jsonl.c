#include "data/jsonl.h"

#include "base/json.h"

#include <stdio.h>

// Other fields may hold integers of any size, such as 64-bit hashes.
static Status parse(Text line, json_t **value) {
    return json_parse(line.bytes, line.size, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL,
                      JSON_MOST_DATA_VALUES, "the line", value);
}

// Takes the first line off the text. A byte-order mark may start any line of files joined by `cat`.
static Text take_line(Text *lines) {
    const char *newline = memchr(lines->bytes, '\n', lines->size);
    const size_t size = newline != NULL ? (size_t)(newline - lines->bytes) : lines->size;
    const Text line = text_slice(*lines, 0, size);
    *lines = text_slice(*lines, size + (newline != NULL), lines->size);
    return text_without_byte_order_mark(line);
}

// The first character that is not white space, or EOF.
static int first_mark(Text line) {
    for (size_t i = 0; i < line.size; i++) {
        if (line.bytes[i] != ' ' && line.bytes[i] != '\t' && line.bytes[i] != '\r') {
            return (uint8_t)line.bytes[i];
        }
    }
    return EOF;
}

static bool is_blank(Text line) {
    return first_mark(line) == EOF;
}

static Status read_line(Text line, const LineSink *sink) {
    if (first_mark(line) == '[') {
        return BAD_INPUT("the line is a JSON array, or starts one; each line must be one object, "
                         "as `jq -c '.[]'` writes them");
    }
    json_t *object;
    Status status = parse(line, &object);
    if (status == STATUS_BAD_INPUT && memmem(line.bytes, line.size, "}\r{", 3) != NULL) {
        return BAD_INPUT("the lines end in carriage returns; convert them with `tr '\\r' '\\n'`");
    }
    if (status == STATUS_OK) {
        status = sink->take(sink->context, object);
    }
    json_decref(object);
    return status;
}

Status jsonl_read(Text lines, const char *name, int64_t first_line, const LineSink *sink) {
    for (int64_t number = first_line; lines.size > 0; number++) {
        const Text line = take_line(&lines);
        const Status status = is_blank(line) ? STATUS_OK : read_line(line, sink);
        if (status != STATUS_OK) {
            error_prefix("%s:%lld", name, (long long)number);
            return status;
        }
    }
    return STATUS_OK;
}

// Takes the first line that is not blank. The value is NULL if that is not JSON.
static Status take_value(Text *lines, json_t **value) {
    Text line = take_line(lines);
    while (is_blank(line) && lines->size > 0) {
        line = take_line(lines);
    }
    return parse(line, value) == STATUS_FAILED ? STATUS_FAILED : STATUS_OK;
}

Status jsonl_first_kind(Text lines, const RowFields *fields, LineKind *kind) {
    json_t *object;
    TRY(take_value(&lines, &object));
    *kind = row_kind(object, fields);
    json_decref(object);
    return STATUS_OK;
}

Status starts_like_jsonl(Text start, const RowFields *fields, bool *alike) {
    json_t *first;
    json_t *second = NULL;
    TRY(take_value(&start, &first));
    const Status status = json_is_object(first) ? take_value(&start, &second) : STATUS_OK;
    *alike = row_kind(first, fields) != LINE_OTHER || json_is_object(second);
    json_decref(first);
    json_decref(second);
    return status;
}
