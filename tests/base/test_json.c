#include "base/json.h"
#include "support/harness.h"

#include <stdlib.h>

START_TEST(values_are_counted_outside_strings) {
    const char text[] = "[1, {\"a\": \"\\\",[{\"}]";
    json_t *value;
    ASSERT_ERROR(json_parse(text, strlen(text), 0, 2, "it", &value), STATUS_BAD_INPUT, "limit");
    ASSERT_OK(json_parse(text, strlen(text), 0, 3, "it", &value));
    json_decref(value);
}
END_TEST

#ifndef OCTET_SANITIZE // which has a malloc of its own
static size_t most_bytes = SIZE_MAX;

void *__libc_malloc(size_t size); // NOLINT(bugprone-reserved-identifier,readability-*): glibc's

__attribute__((visibility("default"))) void *malloc(size_t size) {
    return size <= most_bytes ? __libc_malloc(size) : NULL;
}

// With its quotes the string is a power of two long, so the last quote makes Jansson's buffer grow.
START_TEST(a_parse_that_is_short_of_memory_fails_whole) {
    enum { LETTERS = (1 << 16) - 2 };
    static char text[LETTERS + 4] = "[\"";
    memset(text + 2, 'a', LETTERS);
    text[LETTERS + 2] = '"';
    text[LETTERS + 3] = ']';
    json_t *value;
    for (most_bytes = 1 << 14; most_bytes <= 1 << 16; most_bytes *= 2) {
        ASSERT_ERROR(json_parse(text, sizeof text, 0, 1, "it", &value), STATUS_FAILED, "memory");
    }
    most_bytes = 1 << 19;
    ASSERT_OK(json_parse(text, sizeof text, 0, 1, "it", &value));
    most_bytes = SIZE_MAX;
    ck_assert_uint_eq(json_string_length(json_array_get(value, 0)), LETTERS);
    json_decref(value);
}
END_TEST
#endif

void add_tests(TCase *tests) {
    tcase_add_test(tests, values_are_counted_outside_strings);
#ifndef OCTET_SANITIZE
    tcase_add_test(tests, a_parse_that_is_short_of_memory_fails_whole);
#endif
}
