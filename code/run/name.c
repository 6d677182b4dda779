#include "run/name.h"

#include "base/file.h"
#include "base/memory.h"

#include <string.h>

enum { MOST_NUMBER = 1000000000 };

Status run_name_numbered(const char *name, int number, char **folder) {
    free(*folder);
    *folder = NULL;
    return number == 1 ? text_format(folder, RUNS_FOLDER "/%s", name)
                       : text_format(folder, RUNS_FOLDER "/%s-%d", name, number);
}

Status run_name_unused(const char *name, int *number, char **folder) {
    do {
        TRY(run_name_numbered(name, ++*number, folder));
    } while (path_is_taken(*folder));
    return STATUS_OK;
}

int run_name_number(const char *name, const char *folder) {
    const char *own = basename(folder);
    if (strncmp(own, name, strlen(name)) != 0) {
        return 0;
    }
    const char *rest = own + strlen(name);
    if (rest[0] != '-' || rest[1] < '1' || rest[1] > '9') {
        return rest[0] == '\0';
    }
    char *end;
    const long number = strtol(rest + 1, &end, 10);
    return *end == '\0' && number > 1 && number <= MOST_NUMBER ? (int)number : 0;
}
