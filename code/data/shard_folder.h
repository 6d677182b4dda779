// The folder that shards are being written into: locked, and marked as unfinished.
#pragma once

#include "base/error.h"

#include <stdbool.h>

typedef struct {
    const char *path; // borrowed
    int lock;
    bool is_new;
    char *mark;
} ShardFolder;

// Refuses a folder that holds finished shards, and clears one of unfinished shards.
Status shard_folder_claim(const char *path, ShardFolder *folder);

// Removes the mark; and before that the shards, unless `status` is STATUS_OK. Returns the first
// failure.
Status shard_folder_release(ShardFolder *folder, Status status);
