#include "support/harness.h"

#include "base/file.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char root[] = "/tmp/octet-test-XXXXXX";

const char *optional_data(const char *name) {
    static char path[PATH_MAX];
    const char *folder = getenv("OCTET_TEST_DATA");
    snprintf(path, sizeof path, "%s/%s", folder != NULL ? folder : ".", name);
    if (!path_exists(path)) {
        printf("skipped: OCTET_TEST_DATA has no %s\n", name);
        return NULL;
    }
    return path;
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
    srunner_free(runner);
    path_remove(root);
    return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
