// Rows as the busiest row operations meet them: a register at a time, where they lie.
//
// A kernel is compiled for a Style. If all its activations are plain bf16 it reads and writes them
// in place. Otherwise it works on floats, and other formats pass through row buffers.
#pragma once

#include "cpu/kernels/vector/convert.h"

typedef struct {
    Format kept; // of the activations: bf16 or fp32
    bool narrow;
} Style;

// Calls an ALWAYS_INLINE function with a Style as a constant.
#define WITH_STYLE(function, narrow, all_bf16, ...)                                                \
    ((narrow)     ? function((Style){FORMAT_FP32, true}, __VA_ARGS__)                              \
     : (all_bf16) ? function((Style){FORMAT_BF16, false}, __VA_ARGS__)                             \
                  : function((Style){FORMAT_FP32, false}, __VA_ARGS__))

// An absent tensor counts as one.
static inline bool is_bf16(const Tensor *tensor) {
    return tensor->data == NULL || (is_plain(tensor, FORMAT_BF16) && tensor->tally == NULL);
}

typedef struct {
    Format format;
    char *data;
    const char *ahead; // a row to come, which is fetched as this one is passed over
} Row;

ALWAYS_INLINE Row row_in_place(Format format, const Tensor *tensor, int64_t row) {
    return (Row){format, tensor_row_data(tensor, row), row_ahead(tensor, row)};
}

// A row to be written, and then given to close_row.
ALWAYS_INLINE Row output_row(Format format, float *buffer, const Tensor *tensor, int64_t row) {
    if (format == FORMAT_BF16 || (is_plain(tensor, FORMAT_FP32) && tensor->tally == NULL)) {
        return row_in_place(format, tensor, row);
    }
    return (Row){format, (char *)buffer, (const char *)buffer};
}

// It may be changed too, and then given to close_row.
ALWAYS_INLINE Row input_row(Format format, float *buffer, const Tensor *tensor, int64_t row) {
    const Row opened = output_row(format, buffer, tensor, row);
    if (format != FORMAT_BF16 && opened.data == (char *)buffer) {
        load_row(buffer, tensor, row);
    }
    return opened;
}

ALWAYS_INLINE void close_row(Row opened, const Tensor *tensor, int64_t row) {
    if (opened.format != FORMAT_BF16 && opened.data != tensor_row_data(tensor, row)) {
        store_row(tensor, row, (const float *)opened.data);
    }
}

// For a row that is passed over again.
ALWAYS_INLINE Floats reread_lanes(Row row, int64_t i) {
    return load_lanes(row.format, row.data, i);
}

ALWAYS_INLINE void rewrite_lanes(Row row, int64_t i, Floats values) {
    store_lanes(row.format, row.data, i, values);
}

ALWAYS_INLINE Floats read_lanes(Row row, int64_t i) {
    prefetch_line(row.ahead + i * format_bytes(row.format));
    return reread_lanes(row, i);
}

ALWAYS_INLINE void write_lanes(Row row, int64_t i, Floats values) {
    prefetch_line(row.ahead + i * format_bytes(row.format));
    rewrite_lanes(row, i, values);
}

// Loops over the registers of `count` values.
// NOLINTBEGIN(bugprone-macro-parentheses): `i` is being declared
#define EACH_REGISTER(i, first, count)                                                             \
    for (int64_t i = (first); i < (first) + (count); i += VECTOR_LANES)
// NOLINTEND(bugprone-macro-parentheses)

ALWAYS_INLINE Floats mul_lanes(bool narrow, Floats a, Floats b) {
    if (!narrow) {
        return a * b;
    }
    EACH_LANE (lane) {
        a[lane] = element_mul(narrow, a[lane], b[lane]);
    }
    return a;
}

// The sum of a * b over a group.
ALWAYS_INLINE float group_dot(Row a, Row b, int64_t first, int64_t count) {
    Floats even = {0};
    Floats odd = {0};
    for (int64_t i = first; i < first + count; i += (int64_t)2 * VECTOR_LANES) {
        even = fused(read_lanes(a, i), read_lanes(b, i), even);
        odd = fused(reread_lanes(a, i + VECTOR_LANES), reread_lanes(b, i + VECTOR_LANES), odd);
    }
    return sum_of_lanes(even + odd);
}
