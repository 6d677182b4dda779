// The ways in which a file may be compressed.
#pragma once

#include "base/text.h"

#include <stdio.h>

enum { STORED_BLOCK_BYTES = 1 << 14 };

// A file's bytes as they are stored.
typedef struct {
    const char *name;
    FILE *file;
    int64_t position; // of the end of `unread`
    Text unread;      // of `block`
    char block[STORED_BLOCK_BYTES];
} StoredFile;

// Reads a block if nothing is unread. If nothing is even then, the file has ended.
Status stored_refill(StoredFile *stored);

static inline void stored_consume(StoredFile *stored, size_t size) {
    stored->unread = text_slice(stored->unread, size, stored->unread.size);
}

Status stored_is_corrupt(const StoredFile *stored, const char *reason);
Status stored_is_truncated(const StoredFile *stored);

typedef struct {
    // If `*state` is set, close it even after a failure.
    Status (*open)(StoredFile *stored, void **state);

    // Appends at most `size` bytes, for which there is room, and none only at the end.
    Status (*read)(void *state, StoredFile *stored, size_t size, Buffer *out);

    void (*close)(void *state);
} Codec;

// libarchive 3.6 could read the first two as well, but it checks no gzip checksum, so a flipped bit
// passes as text; and it refuses zstd windows above --long=27, though public dumps often have 31.
extern const Codec GZIP_CODEC, ZSTD_CODEC, LIBARCHIVE_CODEC;
