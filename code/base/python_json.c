// JSON as Python's json module writes and reads it.
#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/utf8.h"

#include <ctype.h>
#include <string.h>

enum { MOST_INTEGER_DIGITS = 18 };

static bool is_in_word(char letter) {
    return isalnum((uint8_t)letter) || letter == '+' || letter == '-' || letter == '.';
}

static bool is_word(const char *word, size_t size, const char *name) {
    return size == strlen(name) && memcmp(word, name, size) == 0;
}

// Writes a number or a name in a way that Jansson takes, in at most twice its size.
static size_t write_word(const char *word, size_t size, char *out) {
    if (is_word(word, size, "NaN")) {
        return (size_t)(stpcpy(out, "[]") - out);
    }
    const size_t sign = word[0] == '-';
    if (is_word(word + sign, size - sign, "Infinity")) {
        return (size_t)(stpcpy(out, sign ? "-1e308" : "1e308") - out);
    }
    size_t end = sign;
    while (end < size && isdigit((uint8_t)word[end])) {
        end++;
    }
    memcpy(out, word, size);
    const bool too_long = end == size && size - sign > MOST_INTEGER_DIGITS;
    return too_long ? (size_t)(stpcpy(out + size, ".0") - out) : size;
}

static size_t make_standard(const char *bytes, size_t size, char *out) {
    size_t written = 0;
    bool in_string = false;
    for (size_t i = 0; i < size;) {
        size_t end = i;
        while (!in_string && end < size && is_in_word(bytes[end])) {
            end++;
        }
        if (end > i) {
            written += write_word(bytes + i, end - i, out + written);
            i = end;
            continue;
        }
        if (in_string && bytes[i] == '\\' && i + 1 < size) {
            out[written++] = bytes[i++];
        } else {
            in_string ^= bytes[i] == '"';
        }
        out[written++] = bytes[i++];
    }
    return written;
}

Status json_parse_python_object(const char *bytes, size_t size, const char *name, json_t **object) {
    const size_t mark = utf8_mark_size(bytes, size);
    char *standard;
    *object = NULL;
    TRY(ALLOCATE(&standard, 2 * (int64_t)size + 1));
    const Status status = json_parse_object(
        standard, make_standard(bytes + mark, size - mark, standard), name, object);
    free(standard);
    return status;
}

Status json_read_python_object(const char *path, size_t most_bytes, json_t **object) {
    MappedFile file;
    TRY(file_map_within(path, most_bytes, &file));
    const Status status = json_parse_python_object(file.bytes, file.size, path, object);
    file_unmap(&file);
    return status;
}
