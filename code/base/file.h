// Files and folders. Every error names the path. Failing to read is bad input; failing to write is
// failed work.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>

#define PARTIAL_SUFFIX ".partial" // of what is still being written

bool path_exists(const char *path);
bool path_is_taken(const char *path); // by anything, even a link that leads nowhere
bool path_is_link(const char *path);
bool same_file(const char *a, const char *b);
bool path_is_folder(const char *path);
bool folder_holds(const char *folder, const char *name);
bool path_has_suffix(const char *path, const char *suffix); // ignoring case

// Whether `name` is `whole`, with or without PARTIAL_SUFFIX.
bool is_whole_or_partial(const char *name, const char *whole);

// The error that errno holds after a failure to read. A want of memory is not bad input.
Status path_unreadable(const char *path);

// Whether the latest error, which may have come from another rank, ends in this errno's text.
bool error_was(int number);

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

// A file that stays readable after its name is removed, or given to another.
typedef struct {
    char *path; // NULL while it is closed
    int descriptor;
} HeldFile;

Status held_file_open(const char *folder, const char *name, HeldFile *file);
Status held_file_map(const HeldFile *file, MappedFile *mapped);
void held_file_close(HeldFile *file); // accepts a zeroed one

// Reads up to `size` - 1 bytes, and terminates them. Gives their number, which is 0 on any failure.
size_t file_read_start(const char *path, char *bytes, size_t size);
bool file_starts_with(const char *path, const char *start); // of under 1 kB

// A file that appears under its name whole and synced, or not at all.
typedef struct {
    int descriptor;
    char *path;
    char *partial_path; // until published: path + PARTIAL_SUFFIX, and a number if that is taken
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

// Puts `staged` in the place of `path`, which may be a folder that holds something. That is then at
// `staged` or at `aside`. Does not sync.
Status path_replace(const char *staged, const char *aside, const char *path);

// Makes the renames in a folder last.
Status folder_sync(const char *folder);

// Makes the folder and any missing parents, so that they last.
Status folder_make(const char *path);

// How many folders folder_make would make; and the removal of so many again, if they are empty.
int path_missing_levels(const char *path);
void folder_unmake(const char *path, int levels);

// Calls `visit` with the path of each entry, until one fails. A folder that is absent has none.
Status folder_visit(const char *folder, Status (*visit)(const char *path, void *context),
                    void *context);

// Removes a file, or a folder with all that it holds, without following links. Absence is no error.
Status path_remove(const char *path);
