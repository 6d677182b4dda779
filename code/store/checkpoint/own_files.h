// Tells the files that octet wrote in a checkpoint's folder from any that a user has put there.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    size_t bytes;    // of octet's; a file with two names counts half under each
    bool has_others; // or the folder itself is a link
} CheckpointFiles;

// Both accept a folder that is absent.
Status checkpoint_files_survey(const char *folder, CheckpointFiles *files);

// Removes octet's files, and then the folder if it is empty. The others move into `heir`, unless
// that is NULL or has their names.
Status checkpoint_files_remove(const char *folder, const char *heir);
