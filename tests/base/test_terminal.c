#include "base/terminal.h"

#include "base/size.h"
#include "support/harness.h"

#include <stdlib.h>

static const char *const SHOWN_AS[][2] = {
    {"a\tb\nc\r\n\\ é 日本 🙂", "a\tb\nc\r\n\\ é 日本 🙂"},
    {"\033[2J\a\b\177", "\\u001b[2J\\u0007\\u0008\\u007f"},
    {"good\rbad\r", "good\\u000dbad\\u000d"},
    {"\xc2\x80\xc2\x9b\xc2\x9f\xc2\xa0", "\\u0080\\u009b\\u009f\xc2\xa0"},
    {"\x9b\xff", "\\x9b\\xff"},
    {"\xc0\x9b\xe0\x82\x9b", "\\xc0\\x9b\\xe0\\x82\\x9b"}, // ESC and CSI, in too many bytes
    {"\xe2\x82\033\xc2", "\\xe2\\x82\\u001b\\xc2"},
};

// A long text is written in pieces, whose ends must fall anywhere in the example.
START_TEST(only_text_is_left_as_it_is) {
    const char *text = SHOWN_AS[_i][0];
    for (int margin = 980; margin < 1030; margin++) {
        char given[1100];
        char *shown;
        size_t size;
        FILE *stream = open_memstream(&shown, &size);
        snprintf(given, sizeof given, "%*s%s", margin, "", text);
        ck_assert(terminal_write(given, strlen(given), stream));
        fclose(stream);
        ck_assert_str_eq(shown + margin, SHOWN_AS[_i][1]);
        free(shown);
    }
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, only_text_is_left_as_it_is, 0, COUNT_OF(SHOWN_AS));
}
