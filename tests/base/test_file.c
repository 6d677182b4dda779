#include "base/file.h"
#include "support/harness.h"

#include <stdlib.h>
#include <unistd.h>

static void assert_holds(const char *path, const char *text) {
    MappedFile file;
    ASSERT_OK(file_map(path, &file));
    ck_assert_uint_eq(file.size, strlen(text));
    ck_assert(file.size == 0 || memcmp(file.bytes, text, file.size) == 0);
    file_unmap(&file);
}

START_TEST(a_file_is_replaced_whole_or_not_at_all) {
    ASSERT_OK(file_write("file", "old", 3));
    const Status outcomes[] = {STATUS_FAILED, STATUS_OK};
    for (int i = 0; i < 2; i++) {
        AtomicFile file;
        ASSERT_OK(atomic_file_open("file", &file));
        ASSERT_OK(atomic_file_write(&file, "newer", 5));
        assert_holds("file", "old");
        ck_assert_int_eq(atomic_file_close(&file, outcomes[i]), outcomes[i]);
        ck_assert(!path_exists("file.partial"));
    }
    assert_holds("file", "newer");
    ASSERT_OK(file_write("file", "", 0));
    assert_holds("file", "");
}
END_TEST

START_TEST(errors_name_the_path) {
    MappedFile file;
    ASSERT_ERROR(file_map("absent", &file), STATUS_BAD_INPUT, "absent");
    ASSERT_OK(folder_make("folder"));
    ASSERT_ERROR(file_map("folder", &file), STATUS_BAD_INPUT, "folder");
    ASSERT_ERROR(file_write("absent/file", "x", 1), STATUS_FAILED, "absent/file");
    ASSERT_OK(file_write("plain", "x", 1));
    ck_assert(folder_make("plain/below") != STATUS_OK && strstr(error_message(), "plain") != NULL);
}
END_TEST

START_TEST(removing_a_folder_spares_what_its_links_point_to) {
    ASSERT_OK(folder_make("doomed/a/b"));
    ASSERT_OK(folder_make("doomed/a/b"));
    ASSERT_OK(folder_make("kept"));
    ASSERT_OK(file_write("kept/file", "x", 1));
    ck_assert_int_eq(symlink("../../kept", "doomed/a/link"), 0);
    ASSERT_OK(path_remove("doomed"));
    ASSERT_OK(path_remove("doomed"));
    ck_assert(!path_exists("doomed") && path_is_folder("kept"));
    assert_holds("kept/file", "x");
}
END_TEST

static void assert_path(Status status, char **path, const char *expected) {
    ASSERT_OK(status);
    ck_assert_str_eq(*path, expected);
    free(*path);
}

START_TEST(paths_join_and_split) {
    char *path;
    assert_path(path_join("a", "b", &path), &path, "a/b");
    assert_path(path_join("a", "/b", &path), &path, "/b");
    assert_path(path_parent("a/b/c", &path), &path, "a/b");
    assert_path(path_parent("c", &path), &path, ".");
    assert_path(path_parent("/c", &path), &path, "/");
    ck_assert(path_has_suffix("A.JSONL", ".jsonl") && !path_has_suffix("l", ".jsonl"));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, a_file_is_replaced_whole_or_not_at_all);
    tcase_add_test(tests, errors_name_the_path);
    tcase_add_test(tests, removing_a_folder_spares_what_its_links_point_to);
    tcase_add_test(tests, paths_join_and_split);
}
