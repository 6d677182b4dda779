#include "base/arena.h"
#include "base/memory.h"
#include "base/sanitizer.h"
#include "base/size.h"
#include "support/harness.h"

#include <stdio.h>

START_TEST(an_arena_carves_what_it_counted) {
    Arena arena = {0};
    ck_assert_ptr_null(ARENA_TAKE(&arena, char, 1));
    ck_assert_ptr_null(ARENA_TAKE(&arena, float, 1000));
    const size_t counted = arena.used;
    arena = (Arena){aligned_alloc(ARENA_ALIGNMENT, counted), 0};
    const char *first = ARENA_TAKE(&arena, char, 1);
    const char *second = (char *)ARENA_TAKE(&arena, float, 1000);
    ck_assert(arena.used == counted && first < second && second + 4000 <= arena.base + counted);
    ck_assert((uintptr_t)second % ARENA_ALIGNMENT == 0);
    arena_reset(&arena);
    free(arena.base);
}
END_TEST

START_TEST(absurd_sizes_fail_instead_of_wrapping) {
    Arena arena = {0};
    ARENA_TAKE(&arena, float, (int64_t)1 << 62);
    ARENA_TAKE(&arena, float, 1000);
    ck_assert(arena.used > PTRDIFF_MAX);
    ck_assert(size_add(SIZE_MAX, 2) == SIZE_MAX && size_mul(SIZE_MAX / 2, 3) == SIZE_MAX);
    float *floats;
    ASSERT_ERROR(ALLOCATE(&floats, (int64_t)1 << 62), STATUS_FAILED, "out of memory");
    free(floats);
}
END_TEST

START_TEST(a_growing_array_keeps_its_items) {
    int *items = NULL;
    int64_t capacity = 0;
    for (int i = 0; i < 100; i++) {
        ASSERT_OK(RESERVE(&items, &capacity, i + 1));
        items[i] = i;
    }
    ASSERT_ERROR(RESERVE(&items, &capacity, (int64_t)1 << 62), STATUS_FAILED, "out of memory");
    ck_assert(capacity >= 100 && capacity < 200 && items[1] == 1 && items[99] == 99);
    free(items);
}
END_TEST

START_TEST(messages_are_readable) {
    const ReadableBytes few = readable_bytes(999);
    const ReadableBytes many = readable_bytes(1440000000);
    ck_assert_str_eq(few.text, "999 bytes");
    ck_assert_str_eq(many.text, "1.4 GB");
    ck_assert_int_eq(BAD_INPUT("%d is odd", 3), STATUS_BAD_INPUT);
    error_prefix("line %d", 7);
    ck_assert_str_eq(error_message(), "line 7: 3 is odd");
}
END_TEST

#ifdef OCTET_SANITIZE
START_TEST(a_span_past_an_arena_buffer_is_caught) {
    static _Alignas(ARENA_ALIGNMENT) char block[4 * ARENA_ALIGNMENT];
    Arena arena = {.base = block};
    const float *values = ARENA_TAKE(&arena, float, 10);
    ck_assert_ptr_nonnull(freopen("report.txt", "w", stderr));
    CHECK_SPAN(values, 11);
}
END_TEST
#endif

void add_tests(TCase *tests) {
#ifdef OCTET_SANITIZE
    tcase_add_exit_test(tests, a_span_past_an_arena_buffer_is_caught, 1);
#else
    report_skip("only a build with sanitizers catches a span past a buffer");
#endif
    tcase_add_test(tests, an_arena_carves_what_it_counted);
    tcase_add_test(tests, absurd_sizes_fail_instead_of_wrapping);
    tcase_add_test(tests, a_growing_array_keeps_its_items);
    tcase_add_test(tests, messages_are_readable);
}
