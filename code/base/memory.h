// Heap memory, with failure reported as a Status. Everything here is released with free().
#pragma once

#include "base/error.h"

#include <stdint.h>
#include <stdlib.h>

// Points `*pointer` at `count` zeroed elements: `TRY(ALLOCATE(&ids, count));`.
#define ALLOCATE(pointer, count)                                                                   \
    memory_status(*(pointer) = memory_zeroed((count), sizeof **(pointer)))

// Makes room for `count` elements in a growing array. On failure the array is left as it was.
#define RESERVE(pointer, capacity, count)                                                          \
    memory_reserve((pointer), (capacity), (count), sizeof **(pointer))

// Returns NULL, with the error message set, on failure.
void *memory_zeroed(int64_t count, size_t element_bytes);

Status memory_reserve(void *array_pointer, int64_t *capacity, int64_t count, size_t element_bytes);

static inline Status memory_status(const void *memory) {
    return memory != NULL ? STATUS_OK : STATUS_FAILED;
}

// Formats into a new string.
Status text_format(char **text, const char *format, ...) PRINTF_LIKE(2);

// A byte count as people read it, such as "1.4 GB": `printf("%s", readable_bytes(n).text)`.
typedef struct {
    char text[24];
} ReadableBytes;

ReadableBytes readable_bytes(size_t bytes);
