// Reading parts of files. They are not mapped: mapped pages count as resident memory, and a file
// that shrinks under its mapping kills the program.
#pragma once

#include "base/file.h"

#include <errno.h>
#include <stdint.h>
#include <string.h>

// Both read exactly `size` bytes.
Status disk_read(int descriptor, const char *path, int64_t offset, size_t size, void *bytes);
Status disk_read_path(const char *path, int64_t offset, size_t size, void *bytes);

// hash_bytes of so many bytes, or with WHOLE_FILE of all.
#define WHOLE_FILE SIZE_MAX
Status disk_hash(const HeldFile *file, int64_t offset, size_t size, uint64_t seed, uint64_t *hash);
