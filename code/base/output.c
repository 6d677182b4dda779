#include "base/output.h"

#include "base/file.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>

static Status check_kind(const Output *output) {
    const char *path = output->path;
    struct stat info;
    if (stat(path, &info) != 0) {
        return BAD_INPUT("%s is a link that leads nowhere; remove it, or choose another name",
                         path);
    }
    if (output->is_folder ? S_ISDIR(info.st_mode) : S_ISREG(info.st_mode)) {
        return STATUS_OK;
    }
    return BAD_INPUT("%s exists and is not a %s; choose another name", path,
                     output->is_folder ? "folder" : "regular file");
}

Status output_check(const Output *output) {
    const char *path = output->path;
    if (path[0] == '\0') {
        return BAD_INPUT("the output needs a name");
    }
    if (!output->is_folder && (path_is_folder(path) || path_has_suffix(path, "/"))) {
        return BAD_INPUT("%s is a folder, and the output is a file; name one inside it", path);
    }
    if (!path_is_taken(path)) {
        return STATUS_OK;
    }
    TRY(check_kind(output));
    Occupant occupant = OCCUPANT_VALUABLE;
    if (output->judge != NULL) {
        TRY(output->judge(path, &occupant));
    }
    if (occupant == OCCUPANT_VALUABLE && !output->force) {
        return BAD_INPUT("%s exists; choose another name, or add --force to replace it", path);
    }
    return STATUS_OK;
}

Status output_spare_input(const char *output, const char *input) {
    return same_file(output, input)
               ? BAD_INPUT("%s is one of the inputs; choose another place for the output", output)
               : STATUS_OK;
}

Status output_write(const Output *output, const void *bytes, size_t size) {
    TRY(output_check(output));
    char real[PATH_MAX];
    const char *path = realpath(output->path, real) != NULL ? real : output->path;
    char *folder;
    TRY(path_parent(path, &folder));
    const int missing = path_missing_levels(folder);
    Status status = folder_make(folder);
    if (status == STATUS_OK) {
        status = file_write(path, bytes, size);
    }
    if (status != STATUS_OK) {
        folder_unmake(folder, missing);
    }
    free(folder);
    return status;
}
