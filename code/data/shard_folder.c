#include "data/shard_folder.h"

#include "base/file.h"
#include "base/memory.h"
#include "data/disk.h"
#include "data/shard.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

static const char MARK_TEXT[] = "`octet tokenize` has not finished writing these shards.\n";

// Counts the shards, whole or partial, that are there; or that remain, after trying to remove them.
static int count_shards(const char *path, bool remove) {
    DIR *listing = opendir(path);
    if (listing == NULL) {
        return 0;
    }
    int count = 0;
    for (struct dirent *entry = readdir(listing); entry != NULL; entry = readdir(listing)) {
        if (path_has_suffix(entry->d_name, SHARD_SUFFIX) ||
            path_has_suffix(entry->d_name, SHARD_SUFFIX ".partial")) {
            count += !remove || unlinkat(dirfd(listing), entry->d_name, 0) != 0;
        }
    }
    closedir(listing);
    return count;
}

static Status lock_and_mark(ShardFolder *folder) {
    const char *path = folder->path;
    if (!folder->is_new && !path_is_folder(path)) {
        return BAD_INPUT("%s is a file; shards need a folder", path);
    }
    TRY(folder_make(path));
    folder->lock = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder->lock < 0) {
        return path_unreadable(path);
    }
    // A file system without locks fails with another error, and goes unprotected.
    if (flock(folder->lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        return BAD_INPUT("another `octet tokenize` is writing into %s", path);
    }
    TRY(path_join(path, UNFINISHED_MARK, &folder->mark));
    if (count_shards(path, path_exists(folder->mark)) > 0) {
        return BAD_INPUT("%s already holds shards; remove them, or choose another folder", path);
    }
    return file_write(folder->mark, MARK_TEXT, strlen(MARK_TEXT));
}

static void unlock(ShardFolder *folder) {
    if (folder->lock >= 0) {
        close(folder->lock);
    }
    free(folder->mark);
}

Status shard_folder_claim(const char *path, ShardFolder *folder) {
    *folder = (ShardFolder){.path = path, .lock = -1, .is_new = !path_exists(path)};
    const Status status = lock_and_mark(folder);
    if (status != STATUS_OK) {
        unlock(folder);
    }
    return status;
}

Status shard_folder_release(ShardFolder *folder, Status status) {
    if (status == STATUS_OK) {
        status = path_remove(folder->mark);
        fsync(folder->lock); // should this fail, a crash could only bring the mark back
    } else if (count_shards(folder->path, true) == 0) {
        unlink(folder->mark);
        if (folder->is_new) {
            rmdir(folder->path);
        }
    }
    unlock(folder);
    return status;
}
