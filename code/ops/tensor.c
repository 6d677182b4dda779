#include "ops/tensor.h"

#include "base/size.h"

Tensor tensor_take(Arena *arena, Format format, int64_t rows, int64_t cols) {
    Tensor tensor = {.format = format, .rows = rows, .cols = cols, .stride = round_up(cols, 16)};
    tensor.data = arena_take(arena, rows, (size_t)(tensor.stride * format_bytes(format)));
    if (format_is_scaled(format)) {
        tensor.row_scales = ARENA_TAKE(arena, float, rows);
    }
    return tensor;
}

Tensor tensor_rows(Tensor tensor, int64_t first, int64_t count) {
    if (tensor.data != NULL) {
        tensor.data = tensor_row_data(&tensor, first);
    }
    if (tensor.row_scales != NULL) {
        tensor.row_scales += first;
    }
    tensor.rows = count;
    return tensor;
}

Tensor tensor_cols(Tensor tensor, int64_t first, int64_t count) {
    if (tensor.data != NULL) {
        tensor.data = (char *)tensor.data + first * format_bytes(tensor.format);
    }
    if (tensor.col_scales != NULL) {
        tensor.col_scales += first;
    }
    tensor.cols = count;
    return tensor;
}
