#include "base/memory.h"

#include "base/size.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void *checked(void *memory, size_t bytes) {
    if (memory == NULL) {
        error_set("out of memory: could not allocate %s", readable_bytes(bytes).text);
    }
    return memory;
}

void *memory_zeroed(int64_t count, size_t element_bytes) {
    const size_t bytes = size_max(size_mul((size_t)count, element_bytes), 1);
    return checked(bytes <= PTRDIFF_MAX ? calloc(bytes, 1) : NULL, bytes);
}

Status memory_reserve(void *array_pointer, int64_t *capacity, int64_t count, size_t element_bytes) {
    if (count <= *capacity) {
        return STATUS_OK;
    }
    const int64_t grown = max_i64(count, *capacity + *capacity / 2 + 16);
    const size_t bytes = size_mul((size_t)grown, element_bytes);
    void *array;
    memcpy(&array, array_pointer, sizeof array);
    array = checked(bytes <= PTRDIFF_MAX ? realloc(array, bytes) : NULL, bytes);
    TRY(memory_status(array));
    memcpy(array_pointer, &array, sizeof array);
    *capacity = grown;
    return STATUS_OK;
}

Status text_format(char **text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    TRY(ALLOCATE(text, length + 1));
    va_start(arguments, format);
    vsnprintf(*text, (size_t)length + 1, format, arguments);
    va_end(arguments);
    return STATUS_OK;
}

ReadableBytes readable_bytes(size_t bytes) {
    static const char *const units[] = {"bytes", "kB", "MB", "GB", "TB", "PB", "EB"};
    double amount = (double)bytes;
    int unit = 0;
    while (amount >= 1000 && unit + 1 < COUNT_OF(units)) {
        amount /= 1000;
        unit++;
    }
    ReadableBytes readable;
    snprintf(readable.text, sizeof readable.text, "%.*f %s", unit > 0, amount, units[unit]);
    return readable;
}
