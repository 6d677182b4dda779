#include "data/files/shard_folder.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/output.h"
#include "data/files/shard.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

static const char MARK_TEXT[] = "`octet tokenize` has not finished writing these shards.\n";

ShardName shard_name(int64_t number) {
    ShardName name;
    snprintf(name.text, sizeof name.text, "%06" PRId64 SHARD_SUFFIX, number);
    return name;
}

static bool has_our_name(const char *path) {
    const char *name = basename(path);
    return is_whole_or_partial(name, shard_name(strtoll(name, NULL, 10)).text);
}

typedef struct {
    const char *path;
    bool is_unfinished;
} Inspection;

static Status judge_entry(const char *path, void *context) {
    const Inspection *folder = context;
    if (strcmp(basename(path), UNFINISHED_MARK) == 0 && !file_starts_with(path, MARK_TEXT)) {
        return BAD_INPUT("octet did not write %s; move it, or choose another folder", path);
    }
    if (has_our_name(path) ? !folder->is_unfinished : path_has_suffix(path, SHARD_SUFFIX)) {
        return BAD_INPUT("%s already holds shards; remove them, or choose another folder",
                         folder->path);
    }
    return STATUS_OK;
}

// Only the shards that a mark calls unfinished may go. Other files stay beside the new ones.
static Status judge_folder(const char *path, Occupant *occupant) {
    *occupant = OCCUPANT_DISPOSABLE;
    return folder_visit(path, judge_entry,
                        &(Inspection){path, folder_holds(path, UNFINISHED_MARK)});
}

static Status remove_if_ours(const char *path, void *context) {
    (void)context;
    return has_our_name(path) ? path_remove(path) : STATUS_OK;
}

static Status lock_and_mark(ShardFolder *folder) {
    const char *path = folder->path;
    const Output output = {.path = path, .is_folder = true, .judge = judge_folder};
    TRY(output_check(&output));
    TRY(folder_make(path));
    TRY(folder_lock_take(path, &folder->lock));
    if (folder->lock == NULL) {
        return BAD_INPUT("another octet is writing into %s", path);
    }
    TRY(output_check(&output)); // again, now that nothing can change
    TRY(folder_lock_sweep(folder->lock));
    TRY(folder_visit(path, remove_if_ours, NULL));
    TRY(path_join(path, UNFINISHED_MARK, &folder->mark));
    return file_write(folder->mark, MARK_TEXT, strlen(MARK_TEXT));
}

static Status unlock(ShardFolder *folder, Status status) {
    folder_lock_release(folder->lock);
    if (status != STATUS_OK) {
        folder_unmake(folder->path, folder->new_folders);
    }
    free(folder->mark);
    return status;
}

Status shard_folder_claim(const char *path, ShardFolder *folder) {
    *folder = (ShardFolder){.path = path, .new_folders = path_missing_levels(path)};
    const Status status = lock_and_mark(folder);
    return status == STATUS_OK ? status : unlock(folder, status);
}

Status shard_folder_release(ShardFolder *folder, Status status) {
    if (folder_lock_confirm(folder->lock) != STATUS_OK) {
        return unlock(folder, STATUS_FAILED);
    }
    if (status == STATUS_OK) {
        status = path_remove(folder->mark);
        (void)folder_sync(folder->path); // should this fail, a crash could only bring the mark back
    } else if (folder_visit(folder->path, remove_if_ours, NULL) == STATUS_OK) {
        unlink(folder->mark);
    }
    return unlock(folder, status);
}
