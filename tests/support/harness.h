// What every Check program shares. A program defines add_tests, and the harness runs each test in
// its own process, inside a new empty working folder.
#pragma once

#include "base/error.h"

#include <check.h>
#include <stdbool.h>
#include <string.h>

void add_tests(TCase *tests);

#define ASSERT_OK(call) ck_assert_msg((call) == STATUS_OK, "%s: %s", #call, error_message())

// The call fails with `status`, and its message contains `words`.
#define ASSERT_ERROR(call, status, words)                                                          \
    do {                                                                                           \
        ck_assert_int_eq((call), (status));                                                        \
        ck_assert_msg(strstr(error_message(), (words)) != NULL, "no \"%s\" in \"%s\"", (words),    \
                      error_message());                                                            \
    } while (0)

// For add_tests: says which tests it leaves out, and why. A program that is left with no tests
// exits with the code that ctest shows as "Skipped".
__attribute__((format(printf, 1, 2))) void report_skip(const char *format, ...);

// The path of an optional data file that is not part of the project, looked for in the folder
// OCTET_TEST_DATA. Valid until the next call.
const char *optional_data(const char *name);

// For add_tests: whether that file exists. If not, reports a skip.
bool has_data_or_skips(const char *name);

// True under `scripts/test --full`, which asks for the slow sweeps too.
bool full_tests(void);
