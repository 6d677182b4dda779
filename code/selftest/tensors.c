#include "selftest/tensors.h"

#include "base/random.h"
#include "base/size.h"
#include "num/scale.h"

enum { VIEW_MARGIN = 16 }; // columns on each side of a strided view

static double edge_value(double x, int64_t row, bool is_outlier) {
    switch (row % 5) {
    case 1: return 0;
    case 2: return x * 1e-40;
    case 3: return is_outlier ? 1 : x * 1e-4;
    case 4: return x * 1e-22;
    default: return x;
    }
}

// Even rows have the peak 127, so that their halves are int8's ties. Odd rows have one more bit
// than e5m2, e4m3, bf16 or fp16 keeps, and run from below fp16's range to above it.
static double tie_value(uint64_t bits, int64_t row, int64_t col) {
    static const int KEPT_BITS[] = {2, 3, 7, 10};
    const double sign = bits >> 63 ? -1 : 1;
    if (row % 2 == 0) {
        return col == 0 ? 127 : sign * ((double)(bits % 127) + 0.5);
    }
    const int kept = KEPT_BITS[col % 4];
    const uint64_t odd = (bits >> 8 & ((2U << kept) - 1)) | 2U << kept | 1;
    return sign * ldexp((double)odd, (int)(bits % 45) - 28 - kept);
}

static double fill_value(Fill fill, uint64_t key, Matrix matrix, int64_t row, int64_t col) {
    const uint64_t index = (uint64_t)(row * matrix.cols + col);
    if (fill == FILL_ONES || fill == FILL_SIGNS) {
        return fill == FILL_SIGNS && row % 2 == 1 ? -1 : 1;
    }
    // The sum of two uniform numbers, with variance 1.
    const uint64_t bits = random_bits(key, index);
    const double x = ((double)(bits >> 32) - (double)(uint32_t)bits) * 0x1p-32 * sqrt(6);
    const bool on_diagonal = col == row % matrix.cols && row < matrix.rows - 1;
    switch (fill) {
    case FILL_UNEVEN: return x * (double)(1 + row * 5 % 7) * (double)(1 + col * 2 % 5) / 16;
    case FILL_MILLIONFOLD: return x * pow(10, (double)(row * 3 % 7 - 6));
    case FILL_EDGES: return edge_value(x, row, col == row * 7 % matrix.cols);
    case FILL_NAN: return on_diagonal ? copysign(NAN, x) : x;
    case FILL_INFINITY: return on_diagonal ? copysign(INFINITY, x) : x;
    case FILL_TIES: return tie_value(bits, row, col);
    case FILL_HUGE_GATES: return col < matrix.cols / 2 ? x * pow(10, (double)(col % 31)) : x;
    case FILL_POSITIVE: return 0.25 + fabs(x);
    case FILL_LARGE_CHANNELS:
        return col % LARGE_CHANNEL_STEP == 0 && col / LARGE_CHANNEL_STEP < LARGE_CHANNELS ? x * 1000
                                                                                          : x;
    default: return x;
    }
}

static Matrix filled(Trial *trial, int64_t rows, int64_t cols, Fill fill) {
    const uint64_t key = trial_key(trial);
    const Matrix matrix = matrix_zeros(trial, rows, cols);
    for (int64_t i = 0; i < rows; i++) {
        for (int64_t j = 0; j < cols; j++) {
            *at(matrix, i, j) = exactly(fill_value(fill, key, matrix, i, j));
        }
    }
    return matrix;
}

static Region region_of(Tensor tensor) {
    const int64_t bytes = format_bytes(tensor.format);
    return (Region){tensor.data, tensor.rows, (size_t)(tensor.cols * bytes),
                    (size_t)(tensor.stride * bytes)};
}

static Region region_of_floats(const float *floats, int64_t count) {
    return region_of(tensor_of_floats((float *)floats, 1, count));
}

float *new_vector(Trial *trial, int64_t count) {
    return trial_device(trial, (size_t)count * sizeof(float));
}

Tensor new_output(Trial *trial, Format format, int64_t rows, int64_t cols) {
    const int64_t margin = trial->strided ? VIEW_MARGIN : 0;
    const bool padded = format != FORMAT_FP32 || trial->strided;
    Tensor tensor = {.format = format, .rows = rows};
    tensor.stride = (padded ? round_up(cols, 16) : cols) + 2 * margin;
    tensor.data = trial_device(trial, (size_t)(rows * tensor.stride * format_bytes(format)));
    tensor.row_scales = format_is_scaled(format) ? new_vector(trial, rows) : NULL;
    trial->widest_row = max_i64(trial->widest_row, cols);
    return tensor_cols(tensor, margin, cols);
}

// Devices and hosts are little-endian.
static void write_codes(Trial *trial, Tensor tensor, Matrix values, const float *factors) {
    const size_t bytes = (size_t)format_bytes(tensor.format);
    char *codes = trial_host(trial, tensor.rows * tensor.cols, bytes);
    for (int64_t i = 0; i < tensor.rows; i++) {
        for (int64_t j = 0; j < tensor.cols; j++) {
            const float scaled = (float)at(values, i, j)->value * factors[i];
            const uint32_t code = format_encode(tensor.format, format_round(tensor.format, scaled));
            memcpy(codes + (size_t)(i * tensor.cols + j) * bytes, &code, bytes);
        }
    }
    trial_write(trial, region_of(tensor), codes);
}

Matrix write_tensor(Trial *trial, Tensor tensor, Matrix values) {
    float *to_code = trial_host(trial, tensor.rows, sizeof(float));
    float *to_value = trial_host(trial, tensor.rows, sizeof(float));
    for (int64_t i = 0; i < tensor.rows; i++) {
        const float peak = (float)approx_peak(at(values, i, 0), tensor.cols).value;
        const Scale scale = scale_for_peak(tensor.format, peak);
        to_code[i] = scale.to_code;
        to_value[i] = scale.to_value;
    }
    write_codes(trial, tensor, values, to_code);
    if (tensor.row_scales != NULL) {
        trial_write(trial, region_of_floats(tensor.row_scales, tensor.rows), to_value);
    }
    return read_tensor(trial, tensor);
}

Input new_input(Trial *trial, Format format, int64_t rows, int64_t cols, Fill fill) {
    const Tensor tensor = new_output(trial, format, rows, cols);
    return (Input){tensor, write_tensor(trial, tensor, filled(trial, rows, cols, fill))};
}

Input new_floats(Trial *trial, int64_t rows, int64_t cols, Fill fill) {
    const Tensor tensor = tensor_of_floats(new_vector(trial, rows * cols), rows, cols);
    trial->widest_row = max_i64(trial->widest_row, cols);
    return (Input){tensor, write_tensor(trial, tensor, filled(trial, rows, cols, fill))};
}

Input new_scaled_input(Trial *trial, Format format, int64_t rows, int64_t cols, Fill fill) {
    const float code_size = format == FORMAT_INT32 ? 0x1p20F : 16;
    Tensor tensor = new_output(trial, format, rows, cols);
    const Matrix row_sizes = filled(trial, 1, rows, FILL_POSITIVE);
    float *to_code = trial_host(trial, rows, sizeof(float));
    for (int64_t i = 0; i < rows; i++) {
        to_code[i] = code_size;
        at(row_sizes, 0, i)->value /= code_size;
    }
    write_codes(trial, tensor, filled(trial, rows, cols, fill), to_code);
    tensor.row_scales = new_vector(trial, rows);
    write_tensor(trial, tensor_of_floats(tensor.row_scales, 1, rows), row_sizes);
    tensor.col_scales = new_floats(trial, 1, round_up(cols, 8), FILL_POSITIVE).tensor.data;
    return (Input){tensor, read_tensor(trial, tensor)};
}

int32_t *new_ids(Trial *trial, int64_t count, int64_t limit) {
    const uint64_t key = trial_key(trial);
    int32_t *ids = trial_host(trial, count, sizeof *ids);
    for (int64_t i = 1; i < count - 1; i++) {
        ids[i] = (int32_t)(random_bits(key, (uint64_t)i) % (uint64_t)limit);
    }
    ids[0] = (int32_t)(limit - 1);
    return ids;
}

static const float *read_scales(Trial *trial, const float *scales, int64_t count) {
    return scales != NULL ? trial_read(trial, region_of_floats(scales, count)) : NULL;
}

Matrix read_tensor(Trial *trial, Tensor tensor) {
    const size_t bytes = (size_t)format_bytes(tensor.format);
    const char *codes = trial_read(trial, region_of(tensor));
    const float *row_scales = read_scales(trial, tensor.row_scales, tensor.rows);
    const float *col_scales = read_scales(trial, tensor.col_scales, tensor.cols);
    const Matrix values = matrix_zeros(trial, tensor.rows, tensor.cols);
    for (int64_t i = 0; i < tensor.rows; i++) {
        for (int64_t j = 0; j < tensor.cols; j++) {
            uint32_t code = 0;
            memcpy(&code, codes + (size_t)(i * tensor.cols + j) * bytes, bytes);
            Approx value = exactly(format_decode(tensor.format, code));
            value = row_scales != NULL ? approx_mul(false, value, exactly(row_scales[i])) : value;
            value = col_scales != NULL ? approx_mul(false, value, exactly(col_scales[j])) : value;
            *at(values, i, j) = value;
        }
    }
    return values;
}

Matrix read_floats(Trial *trial, const float *floats, int64_t rows, int64_t cols) {
    return read_tensor(trial, tensor_of_floats((float *)floats, rows, cols));
}
