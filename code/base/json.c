#include "base/json.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/utf8.h"

#include <inttypes.h>
#include <math.h>
#include <setjmp.h>

Status json_put(json_t *object, const char *key, json_t *value) {
    return json_object_set_new(object, key, value) == 0 ? STATUS_OK : FAILED("out of memory");
}

Status json_append(json_t *array, json_t *value) {
    return json_array_append_new(array, value) == 0 ? STATUS_OK : FAILED("out of memory");
}

Status json_put_all(json_t *object, json_t *other) {
    const bool put = !json_is_object(other) || json_object_update(object, other) == 0;
    return put ? STATUS_OK : FAILED("out of memory");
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

// Jansson's scanner reads past its buffer after a failed allocation, so a parse that runs out of
// memory jumps out instead, and what it has built is lost. Other calls, a host program's included,
// get what the allocator that was there before gives.
static json_malloc_t next_malloc;
static json_free_t next_free;
static _Thread_local jmp_buf *escape;

static void *allocate_or_escape(size_t size) {
    void *memory = next_malloc(size);
    if (memory == NULL && escape != NULL) {
        longjmp(*escape, 1);
    }
    return memory;
}

__attribute__((constructor)) static void install_allocator(void) {
    json_get_alloc_funcs(&next_malloc, &next_free);
    json_set_alloc_funcs(allocate_or_escape, next_free);
}

__attribute__((destructor)) static void remove_allocator(void) {
    json_set_alloc_funcs(next_malloc, next_free);
}

// False if memory ran out.
static bool load(const char *bytes, size_t size, size_t flags, json_error_t *error,
                 json_t **value) {
    jmp_buf here;
    if (setjmp(here) != 0) {
        escape = NULL;
        return false;
    }
    escape = &here;
    *value = json_loadb(bytes, size, flags, error);
    escape = NULL;
    return true;
}

// Every value but the outermost follows a comma or an opening bracket.
static bool has_more_values(const char *bytes, size_t size, int64_t most) {
    bool in_string = false;
    for (size_t i = 0; i < size && most >= 0 && (size_t)most < size - i; i++) {
        if (in_string) {
            in_string = bytes[i] != '"';
            i += bytes[i] == '\\';
        } else {
            in_string = bytes[i] == '"';
            most -= bytes[i] == ',' || bytes[i] == '[' || bytes[i] == '{';
        }
    }
    return most < 0;
}

Status json_parse(const char *bytes, size_t size, size_t flags, int64_t most_values,
                  const char *name, json_t **value) {
    *value = NULL;
    if (has_more_values(bytes, size, most_values)) {
        return BAD_INPUT("%s is over the limit of %" PRId64 " JSON values", name, most_values);
    }
    json_error_t error;
    if (!load(bytes, size, flags, &error, value)) {
        return FAILED("out of memory while parsing %s", name);
    }
    if (*value != NULL) {
        return STATUS_OK;
    }
    if (json_error_code(&error) == json_error_stack_overflow) {
        return BAD_INPUT("%s is over the limit of %d levels of nesting", name,
                         JSON_PARSER_MAX_DEPTH);
    }
    if (memchr(bytes, '\n', size) == NULL) {
        return BAD_INPUT("%s is not valid JSON: column %d: %s", name, error.column, error.text);
    }
    return BAD_INPUT("%s is not valid JSON: line %d: %s", name, error.line, error.text);
}

Status json_parse_object(const char *bytes, size_t size, const char *name, json_t **object) {
    TRY(json_parse(bytes, size, JSON_REJECT_DUPLICATES, JSON_MOST_VALUES, name, object));
    if (!json_is_object(*object)) {
        json_decref(*object);
        *object = NULL;
        return BAD_INPUT("%s is not a JSON object", name);
    }
    return STATUS_OK;
}

Status json_read_object(const char *path, size_t most_bytes, json_t **object) {
    MappedFile file;
    TRY(file_map_within(path, most_bytes, &file));
    const size_t start = utf8_mark_size(file.bytes, file.size);
    const Status status = json_parse_object(file.bytes + start, file.size - start, path, object);
    file_unmap(&file);
    return status;
}

// Measured first, since json_dumps leaves out a part of a key if its buffer once fails to grow.
Status json_line(const json_t *value, size_t flags, char **text) {
    const size_t size = json_dumpb(value, NULL, 0, flags);
    TRY(ALLOCATE(text, (int64_t)size + 2));
    if (size == 0 || json_dumpb(value, *text, size, flags) != size) {
        free(*text);
        *text = NULL;
        return FAILED("out of memory");
    }
    (*text)[size] = '\n';
    return STATUS_OK;
}
