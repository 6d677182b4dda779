#include "base/json.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"

#include <math.h>
#include <string.h>

Status json_put(json_t *object, const char *key, json_t *value) {
    return json_object_set_new(object, key, value) == 0 ? STATUS_OK : FAILED("out of memory");
}

json_t *json_of_number(double number) {
    return isfinite(number) ? json_real(number) : json_null();
}

json_t *json_of_bytes(const char *bytes, size_t size) {
    char *text;
    size_t text_size;
    if (utf8_mend(bytes, size, &text, &text_size) != STATUS_OK) {
        return NULL;
    }
    json_t *string = json_stringn(text, text_size);
    free(text);
    return string;
}

Status json_parse_object(const char *bytes, size_t size, const char *name, json_t **object) {
    json_error_t error;
    *object = json_loadb(bytes, size, JSON_REJECT_DUPLICATES, &error);
    if (*object == NULL) {
        return BAD_INPUT("%s is not valid JSON: line %d: %s", name, error.line, error.text);
    }
    if (!json_is_object(*object)) {
        json_decref(*object);
        *object = NULL;
        return BAD_INPUT("%s is not a JSON object", name);
    }
    return STATUS_OK;
}

Status json_read_object(const char *path, size_t most_bytes, json_t **object) {
    static const char mark[] = "\xef\xbb\xbf";
    const size_t mark_bytes = sizeof mark - 1;
    MappedFile file;
    TRY(file_map(path, &file));
    const size_t start =
        file.size >= mark_bytes && memcmp(file.bytes, mark, mark_bytes) == 0 ? mark_bytes : 0;
    Status status;
    if (file.size > most_bytes) {
        status = BAD_INPUT("%s is over the limit of %zu MiB", path, most_bytes >> 20);
    } else {
        status = json_parse_object(file.bytes + start, file.size - start, path, object);
    }
    file_unmap(&file);
    return status;
}

Status json_line(const json_t *value, size_t flags, char **text) {
    char *dump = json_dumps(value, flags);
    if (dump == NULL) {
        return FAILED("out of memory");
    }
    const Status status = text_format(text, "%s\n", dump);
    free(dump);
    return status;
}
