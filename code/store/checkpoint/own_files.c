#include "store/checkpoint/own_files.h"

#include "base/size.h"
#include "store/checkpoint/rank_files.h"

#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_ours(const char *path) {
    static const char *const NAMES[] = {CHECKPOINT_STATE, CHECKPOINT_MODEL, CHECKPOINT_OPTIMIZER,
                                        CHECKPOINT_TOKENIZER, TOKENIZER_CONFIG};
    const char *name = basename(path);
    const int64_t rank = strtoll(name + strcspn(name, "0123456789"), NULL, 10);
    bool found = is_whole_or_partial(name, rank_file_name(rank).text);
    for (int64_t i = 0; i < COUNT_OF(NAMES); i++) {
        found |= is_whole_or_partial(name, NAMES[i]);
    }
    return found && !path_is_folder(path);
}

// NFS keeps a removed file under such a name for as long as it is open.
static bool is_ghost(const char *path) {
    return strncmp(basename(path), ".nfs", strlen(".nfs")) == 0;
}

static Status count_entry(const char *path, void *context) {
    CheckpointFiles *files = context;
    struct stat info;
    if (!is_ours(path)) {
        files->has_others |= !is_ghost(path);
    } else if (lstat(path, &info) == 0) {
        files->bytes += (size_t)info.st_size / size_max(info.st_nlink, 1);
    }
    return STATUS_OK;
}

static bool is_plain_folder(const char *path) {
    return path_is_folder(path) && !path_is_link(path);
}

Status checkpoint_files_survey(const char *folder, CheckpointFiles *files) {
    const bool is_plain = is_plain_folder(folder);
    *files = (CheckpointFiles){.has_others = !is_plain && path_is_taken(folder)};
    return is_plain ? folder_visit(folder, count_entry, files) : STATUS_OK;
}

static Status clear_entry(const char *path, void *context) {
    const char *heir = *(const char **)context;
    if (is_ours(path)) {
        return path_remove(path);
    }
    char place[PATH_MAX];
    const bool moves = heir != NULL && !is_ghost(path) && path_is_folder(heir) &&
                       snprintf(place, sizeof place, "%s/%s", heir, basename(path)) < PATH_MAX &&
                       !path_is_taken(place);
    return moves ? path_publish(path, place) : STATUS_OK;
}

Status checkpoint_files_remove(const char *folder, const char *heir) {
    if (is_plain_folder(folder)) {
        TRY(folder_visit(folder, clear_entry, (void *)&heir));
        rmdir(folder);
    }
    return STATUS_OK;
}
