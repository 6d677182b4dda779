// JSON as Python's json module writes and reads it.
#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"

#include <ctype.h>

static bool is_in_word(char letter) {
    return isalnum((uint8_t)letter) || letter == '+' || letter == '-' || letter == '.';
}

// A whole string, a whole number or word, or else one character.
static Text first_token(Text text) {
    size_t size = 1;
    if (text.bytes[0] == '"') {
        while (size < text.size && text.bytes[size] != '"') {
            size += text.bytes[size] == '\\' ? 2 : 1;
        }
        return text_head(text, size + 1);
    }
    while (is_in_word(text.bytes[0]) && size < text.size && is_in_word(text.bytes[size])) {
        size++;
    }
    return text_head(text, size);
}

static bool is_huge_integer(Text token) {
    const bool is_negative = token.bytes[0] == '-';
    const Text digits = text_slice(token, is_negative, token.size);
    const Text most = text_of(is_negative ? "9223372036854775808" : "9223372036854775807");
    for (size_t i = 0; i < digits.size; i++) {
        if (!isdigit((uint8_t)digits.bytes[i])) {
            return false;
        }
    }
    return digits.size > most.size ||
           (digits.size == most.size && memcmp(digits.bytes, most.bytes, most.size) > 0);
}

Status json_respell_python(Text text, NonFiniteSpelling spelling, Buffer *respelt) {
    while (text.size > 0) {
        const Text token = first_token(text);
        Text standard = token;
        if (text_equal(token, text_of("NaN"))) {
            standard = text_of(spelling.nan);
        } else if (text_equal(token, text_of("Infinity"))) {
            standard = text_of(spelling.infinity);
        } else if (text_equal(token, text_of("-Infinity"))) {
            standard = text_of(spelling.minus_infinity);
        }
        TRY(buffer_append(respelt, standard));
        TRY(is_huge_integer(token) ? buffer_append(respelt, text_of(".0")) : STATUS_OK);
        text = text_slice(text, token.size, text.size);
    }
    return STATUS_OK;
}

Status json_parse_python_object(const char *bytes, size_t size, const char *name, json_t **object) {
    *object = NULL;
    Buffer respelt = {0};
    Status status = json_respell_python(text_without_byte_order_mark((Text){bytes, size}),
                                        (NonFiniteSpelling){"[]", "1e308", "-1e308"}, &respelt);
    if (status == STATUS_OK) {
        status = json_parse_object(buffer_text(&respelt).bytes, respelt.size, name, object);
    }
    free(respelt.bytes);
    return status;
}

Status json_read_python_object(const char *path, size_t most_bytes, json_t **object) {
    MappedFile file;
    TRY(file_map_within(path, most_bytes, &file));
    const Status status = json_parse_python_object(file.bytes, file.size, path, object);
    file_unmap(&file);
    return status;
}
