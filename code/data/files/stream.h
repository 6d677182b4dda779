// The bytes of a file or pipe, front to back, unpacked if they are gzip, xz, bzip2 or zstd.
#pragma once

#include "base/text.h"

typedef struct Stream Stream;

Status stream_open(const char *path, Stream **stream); // borrows the path; "-" is standard input
void stream_close(Stream *stream);                     // accepts NULL

// Appends `size` bytes, or fewer at the end.
Status stream_read(Stream *stream, size_t size, Buffer *buffer);

const char *stream_name(const Stream *stream); // valid for as long as the path
int64_t stream_position(const Stream *stream); // in the bytes as they are stored

// The descriptor of a regular file that is not packed; otherwise -1.
int stream_plain_file(const Stream *stream);

// The length of a path without a suffix such as ".gz".
size_t unpacked_name_length(const char *path);
