// The hub's hash of a file: SHA-256 for one in LFS, and for any other git's SHA-1 of a blob.
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

// The length of `hash` tells which kind it is. The file has `size` bytes.
Status checksum_matches(int descriptor, const char *path, int64_t size, const char *hash,
                        bool *matches);
