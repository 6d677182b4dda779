// Files and folders. Every error names the path. Failing to read is bad input; failing to write is
// failed work.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>

bool path_exists(const char *path);
bool path_is_folder(const char *path);
bool folder_holds(const char *folder, const char *name);
bool path_has_suffix(const char *path, const char *suffix); // ignoring case

// The error that errno holds after a failure to read. A want of memory is not bad input.
Status path_unreadable(const char *path);

// The caller frees the results. An absolute `name` ignores `folder`.
Status path_join(const char *folder, const char *name, char **path);
Status path_parent(const char *path, char **folder);

// A whole regular file, mapped read-only. The bytes are not terminated.
typedef struct {
    const char *bytes;
    size_t size;
} MappedFile;

Status file_map(const char *path, MappedFile *file);
Status file_map_within(const char *path, size_t most_bytes, MappedFile *file); // whole MiB
void file_unmap(MappedFile *file); // accepts a zeroed MappedFile

// A file that appears under its name whole and synced, or not at all.
typedef struct {
    int descriptor;
    char *path;
    char *partial_path; // path + ".partial", until published
} AtomicFile;

Status atomic_file_open(const char *path, AtomicFile *file);
Status atomic_file_write(AtomicFile *file, const void *bytes, size_t size);

// Publishes the file if `status`, the outcome of the writes, is STATUS_OK, and removes it
// otherwise. Returns the first failure.
Status atomic_file_close(AtomicFile *file, Status status);

// The three calls above in one.
Status file_write(const char *path, const void *bytes, size_t size);

// Renames a finished file or folder, and syncs the folder that now holds it.
Status path_publish(const char *from, const char *to);

// Makes the renames in a folder last.
Status folder_sync(const char *folder);

// Makes the folder and any missing parents, so that they last.
Status folder_make(const char *path);

// Removes a file, or a folder with all that it holds, without following links. Absence is no error.
Status path_remove(const char *path);
