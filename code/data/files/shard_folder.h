// The folder that shards are being written into: locked, and marked as unfinished.
#pragma once

#include "base/folder_lock.h"

#include <stdint.h>

typedef struct {
    const char *path; // borrowed
    FolderLock *lock;
    int new_folders; // that were made for it
    char *mark;
} ShardFolder;

// Refuses a folder that holds finished shards, and clears one of unfinished shards.
Status shard_folder_claim(const char *path, ShardFolder *folder);

typedef struct {
    char text[40];
} ShardName;

ShardName shard_name(int64_t number);

// Removes the mark; and before that the shards, unless `status` is STATUS_OK. Returns the first
// failure.
Status shard_folder_release(ShardFolder *folder, Status status);
