// Reads a file of documents, whatever its compression, encoding and container, as UTF-8: text as it
// is, and rows as JSONL.
#pragma once

#include "data/text/jsonl.h"

typedef struct Reader Reader;

// Borrows the path and the fields; "-" is standard input. Refuses a binary file.
Status reader_open(const char *path, const RowFields *fields, Reader **reader);
void reader_close(Reader *reader); // accepts NULL

// Appends `size` bytes or somewhat more; fewer only at the end.
Status reader_read(Reader *reader, size_t size, Buffer *out);

Container reader_container(const Reader *reader);
const char *reader_name(const Reader *reader); // valid for as long as the path
int64_t reader_position(const Reader *reader); // in the bytes as they are stored

// Whether reader_open would refuse a regular file as binary. It reads only the first bytes.
Status reader_finds_binary(const char *path, const RowFields *fields, bool *is_binary);
