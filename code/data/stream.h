// The bytes of a file or pipe, front to back, unpacked if they are zstd.
#pragma once

#include "data/text.h"

typedef struct Stream Stream;

Status stream_open(const char *path, Stream **stream); // borrows the path; "-" is standard input
void stream_close(Stream *stream);                     // accepts NULL

// Appends `size` bytes, or fewer at the end.
Status stream_read(Stream *stream, size_t size, Buffer *buffer);

const char *stream_name(const Stream *stream); // valid for as long as the path
int64_t stream_position(const Stream *stream); // in the bytes as they are stored
