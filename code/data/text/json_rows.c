#include "data/text/json_rows.h"

static Status fault(const JsonRows *state, const char *what) {
    return BAD_INPUT("%s: row %lld: %s", state->name, (long long)state->rows + 1, what);
}

static void put(Buffer *lines, char c) {
    lines->bytes[lines->size++] = c;
}

static Status between_rows(JsonRows *state, char c, Buffer *lines) {
    if (c == '{') {
        state->depth = 1;
        put(lines, c);
    } else if (c == (state->in_array ? ']' : '[')) {
        state->in_array = !state->in_array;
    } else if (c != ',' && !is_ascii_space(c)) {
        return fault(state, "it is not a JSON object, such as {\"text\": \"...\"}");
    }
    return STATUS_OK;
}

static Status within_string(JsonRows *state, char c, Buffer *lines) {
    state->in_string = c != '"' || state->after_backslash;
    state->after_backslash = c == '\\' && !state->after_backslash;
    put(lines, c);
    return c == '\n' ? fault(state, "a string is not closed before the end of its line")
                     : STATUS_OK;
}

static void within_row(JsonRows *state, char c, Buffer *lines) {
    state->in_string = c == '"';
    state->depth += (c == '{' || c == '[') - (c == '}' || c == ']');
    put(lines, (char)(c == '\n' ? ' ' : c));
    if (state->depth == 0) {
        put(lines, '\n');
        state->rows++;
    }
}

Status json_rows_convert(JsonRows *state, Text part, bool last, Buffer *lines) {
    TRY(buffer_reserve(lines, 2 * part.size));
    for (size_t i = 0; i < part.size; i++) {
        if (state->in_string) {
            TRY(within_string(state, part.bytes[i], lines));
        } else if (state->depth > 0) {
            within_row(state, part.bytes[i], lines);
        } else {
            TRY(between_rows(state, part.bytes[i], lines));
        }
    }
    if (last && (state->depth > 0 || state->in_array)) {
        return fault(state, "the file is truncated, or a bracket is not closed");
    }
    return STATUS_OK;
}
