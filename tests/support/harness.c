#include "support/harness.h"

#include "base/file.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char root[] = "/tmp/octet-test-XXXXXX";

void report_skip(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("skipped: ", stdout);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    fflush(stdout); // or each test's process would print it again
}

const char *optional_data(const char *name) {
    static char path[PATH_MAX];
    const char *folder = getenv("OCTET_TEST_DATA");
    snprintf(path, sizeof path, "%s/%s", folder != NULL ? folder : ".", name);
    return path;
}

bool has_data_or_skips(const char *name) {
    // Tests run in folders of their own, so only an absolute path would reach them.
    const char *path = optional_data(name);
    const bool exists = path[0] == '/' && path_exists(path);
    if (!exists) {
        report_skip("OCTET_TEST_DATA, an absolute path, has no %s", name);
    }
    return exists;
}

bool full_tests(void) {
    return getenv("OCTET_TEST_FULL") != NULL;
}

static void enter_new_folder(void) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/XXXXXX", root);
    ck_assert(mkdtemp(folder) != NULL && chdir(folder) == 0);
}

int main(int argc, char **argv) {
    (void)argc;
    if (mkdtemp(root) == NULL) {
        perror(root);
        return EXIT_FAILURE;
    }
    TCase *tests = tcase_create("all");
    tcase_set_timeout(tests, 900);
    tcase_add_checked_fixture(tests, enter_new_folder, NULL);
    add_tests(tests);
    Suite *suite = suite_create(basename(argv[0]));
    suite_add_tcase(suite, tests);

    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    const int failures = srunner_ntests_failed(runner);
    const int status = srunner_ntests_run(runner) > 0 ? EXIT_SUCCESS : OCTET_SKIP_CODE;
    srunner_free(runner);
    path_remove(root);
    return failures == 0 ? status : EXIT_FAILURE;
}
