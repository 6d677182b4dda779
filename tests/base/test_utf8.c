#include "base/utf8.h"
#include "support/harness.h"

#include <stdlib.h>

#define BAD "\xef\xbf\xbd"

static void check_mended(const char *bytes, const char *expected) {
    char *text;
    size_t size;
    ASSERT_OK(utf8_mend(bytes, strlen(bytes), &text, &size));
    ck_assert_str_eq(text, expected);
    ck_assert_uint_eq(size, strlen(expected));
    free(text);
}

START_TEST(each_ill_formed_run_becomes_one_replacement) {
    check_mended("aé€😀", "aé€😀");
    check_mended("\xf0\x9f\x98!", BAD "!");            // cut short
    check_mended("\xc0\xaf", BAD BAD);                 // overlong
    check_mended("\xed\xa0\x80", BAD BAD BAD);         // a surrogate
    check_mended("\xf4\x90\x80\x80", BAD BAD BAD BAD); // past U+10FFFF
}
END_TEST

START_TEST(only_an_unfinished_character_is_held_back) {
    const char text[] = "aé€😀";
    const size_t shown[] = {0, 1, 1, 3, 3, 3, 6, 6, 6, 6, 10};
    for (size_t size = 0; size < sizeof text; size++) {
        ck_assert_uint_eq(utf8_complete_prefix(text, size), shown[size]);
    }
    ck_assert_uint_eq(utf8_complete_prefix("\xed\xa0", 2), 2); // no byte could finish it
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, each_ill_formed_run_becomes_one_replacement);
    tcase_add_test(tests, only_an_unfinished_character_is_held_back);
}
