#include "train/run_name.h"

#include "base/file.h"
#include "base/memory.h"

static Status number_folder(const char *name, int number, char **folder) {
    free(*folder);
    *folder = NULL;
    return number == 1 ? text_format(folder, RUNS_FOLDER "/%s", name)
                       : text_format(folder, RUNS_FOLDER "/%s-%d", name, number);
}

Status run_name_folder(const char *name, bool unused, char **folder) {
    int number = 0;
    do {
        TRY(number_folder(name, ++number, folder));
    } while (path_exists(*folder));
    return unused || number == 1 ? STATUS_OK : number_folder(name, number - 1, folder);
}
