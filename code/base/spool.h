// Bytes that are written once and then read at any place. They stay in memory while they are few,
// and beyond that go to a temporary file that has no name, and so cannot be left behind.
#pragma once

#include "base/text.h"

#include <stdio.h>

enum { SPOOL_MEMORY_BYTES = 1 << 25 };

// Start from {0}.
typedef struct {
    FILE *file;
    int64_t file_bytes;
    Buffer tail; // what follows the file's bytes
} Spool;

Status spool_append(Spool *spool, Text bytes);
Status spool_read(const Spool *spool, int64_t offset, size_t size, char *bytes); // on any thread
void spool_free(Spool *spool);

// Such a file by itself, and the error that errno holds after a failure to write it.
Status temporary_file_open(FILE **file);
Status temporary_file_failure(void);
