// Brings one file of the hub to the disk.
#pragma once

#include "hub/http.h"

typedef struct {
    const char *name; // for messages
    const char *route;
    const char *hash; // see hub/checksum.h
    int64_t size;
} RemoteFile;

// Makes `path`, unless it is there: whole and checked, or not at all. Until then the bytes lie in
// `path`.incomplete, from which a later call goes on. Processes take turns by the file `lock`.
Status download(Http *http, const RemoteFile *file, const char *path, const char *lock);
