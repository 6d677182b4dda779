#include "base/parse.h"
#include "base/size.h"
#include "support/harness.h"

static const Range ANY = {0};

START_TEST(counts_may_be_spelt_many_ways) {
    const char *const spellings[] = {"50000", "50_000", "50k", "50K", "5e4", "0.05M", "50000.0"};
    int64_t count;
    for (int i = 0; i < COUNT_OF(spellings); i++) {
        ASSERT_OK(parse_count(spellings[i], ANY, &count));
        ck_assert_int_eq(count, 50000);
    }
    ASSERT_OK(parse_count("1.1k", ANY, &count));
    ck_assert_int_eq(count, 1100);
    ASSERT_OK(parse_count("010", ANY, &count));
    ck_assert_int_eq(count, 10);
    ASSERT_OK(parse_count("9223372036854775807", ANY, &count));
    ck_assert_int_eq(count, INT64_MAX);
}
END_TEST

START_TEST(what_is_no_count_is_refused) {
    const char *const texts[] = {"",    "k",   "1.5",  "1,000", "5 0", "_5",
                                 "5kb", "nan", "0x10", "1e30",  "inf", "9223372036854775808"};
    int64_t count;
    for (int i = 0; i < COUNT_OF(texts); i++) {
        ASSERT_ERROR(parse_count(texts[i], ANY, &count), STATUS_BAD_INPUT, "not a whole number");
    }
    ASSERT_ERROR(parse_count("-1", ANY, &count), STATUS_BAD_INPUT, "-1 is less than 0");
    ASSERT_ERROR(parse_count("9", (Range){1, 8}, &count), STATUS_BAD_INPUT, "not from 1 to 8");
}
END_TEST

START_TEST(numbers_are_finite_and_have_a_decimal_point) {
    double number;
    ASSERT_OK(parse_number(".5E-1", ANY, &number));
    ck_assert_double_eq(number, 0.05);
    ASSERT_ERROR(parse_number("0,02", ANY, &number), STATUS_BAD_INPUT, "decimal point");
    ASSERT_ERROR(parse_number("nan", ANY, &number), STATUS_BAD_INPUT, "not a number");
    ASSERT_ERROR(parse_number("1e999", ANY, &number), STATUS_BAD_INPUT, "not a number");
}
END_TEST

static const char *nearest(const char *typed) {
    const char *const names[] = {"batch", "micro_batch", "length", "lr", "steps"};
    Suggestion suggestion = {.typed = typed};
    for (int i = 0; i < COUNT_OF(names); i++) {
        suggestion_offer(&suggestion, names[i]);
    }
    return suggestion.nearest;
}

START_TEST(only_a_near_name_is_suggested) {
    ck_assert_str_eq(nearest("LENGHT"), "length");
    ck_assert_str_eq(nearest("batch_size"), "batch");
    ck_assert_str_eq(nearest("microbatch"), "micro_batch");
    ck_assert_ptr_null(nearest("colour"));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, counts_may_be_spelt_many_ways);
    tcase_add_test(tests, what_is_no_count_is_refused);
    tcase_add_test(tests, numbers_are_finite_and_have_a_decimal_point);
    tcase_add_test(tests, only_a_near_name_is_suggested);
}
