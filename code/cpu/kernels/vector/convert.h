// Rows of any format to floats and back. Kernels read and write tensors through these, or through
// rows.h, so no other needs a loop for each format.
#pragma once

#include "cpu/kernels/vector/lanes.h"
#include "num/dither.h"
#include "num/scale.h"

// Calls an ALWAYS_INLINE function with a format other than int32 as a constant.
#define WITH_FORMAT(function, format, ...)                                                         \
    switch (format) {                                                                              \
    case FORMAT_BF16: function(FORMAT_BF16, __VA_ARGS__); break;                                   \
    case FORMAT_FP16: function(FORMAT_FP16, __VA_ARGS__); break;                                   \
    case FORMAT_E4M3: function(FORMAT_E4M3, __VA_ARGS__); break;                                   \
    case FORMAT_E5M2: function(FORMAT_E5M2, __VA_ARGS__); break;                                   \
    case FORMAT_INT8: function(FORMAT_INT8, __VA_ARGS__); break;                                   \
    default: function(FORMAT_FP32, __VA_ARGS__); break;                                            \
    }

ALWAYS_INLINE float value_at(Format format, const void *data, int64_t i) {
    return format_decode(format, format_bytes(format) == 1   ? ((const uint8_t *)data)[i]
                                 : format_bytes(format) == 2 ? ((const uint16_t *)data)[i]
                                                             : ((const Word *)data)[i]);
}

ALWAYS_INLINE void decode_as(Format format, float *restrict out, const void *restrict data,
                             float scale, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        out[i] = value_at(format, data, i) * scale;
    }
}

static void decode(Format format, float *out, const void *data, float scale, int64_t count) {
    if (format == FORMAT_INT32) {
        decode_as(FORMAT_INT32, out, data, scale, count);
        return;
    }
    WITH_FORMAT(decode_as, format, out, data, scale, count)
}

ALWAYS_INLINE void encode_as(Format format, void *restrict data, const float *restrict values,
                             float to_code, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const float scaled = format_is_scaled(format) ? values[i] * to_code : values[i];
        const uint32_t code = format_from_float(format, scaled);
        if (format_bytes(format) == 1) {
            ((uint8_t *)data)[i] = (uint8_t)code;
        } else if (format_bytes(format) == 2) {
            ((uint16_t *)data)[i] = (uint16_t)code;
        } else {
            ((Word *)data)[i] = code;
        }
    }
}

// The two formats that most rows are stored in have shortcuts for ordinary values. Each gives
// encode_as's bits, or returns false.
static bool encode_ordinary_bf16(uint16_t *restrict data, const float *restrict values,
                                 int64_t count) {
    uint32_t peak = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint32_t bits = float_to_bits(values[i]);
        peak = magnitude_bits(values[i]) > peak ? magnitude_bits(values[i]) : peak;
        data[i] = (uint16_t)((bits + 0x7fffU + (bits >> 16 & 1)) >> 16);
    }
    return peak <= float_to_bits(format_traits(FORMAT_BF16).largest);
}

static bool encode_ordinary_int8(int8_t *restrict data, const float *restrict values, Scale scale,
                                 int64_t count, const char *ahead) {
    int64_t i = 0;
    for (; i + (int64_t)sizeof(Words) <= count; i += (int64_t)sizeof(Words)) {
        Integers codes[4];
        prefetch_line(ahead + i);
        UNROLLED
        for (int v = 0; v < 4; v++) {
            codes[v] = nearest_integers(((const Floats *)(values + i))[v] * scale.to_code);
        }
        *(Words *)(data + i) = bytes_along(codes);
    }
    encode_as(FORMAT_INT8, data + i, values + i, scale.to_code, count - i);
    return is_finite(scale.to_value);
}

// How to round a row: code[i] = round(value[i] * factor * col_factors[i]).
typedef struct {
    Format format;
    float factor;
    const float *col_factors; // NULL for ones
    bool dithered;
    uint32_t row_key;   // of the dither
    uint32_t first_col; // the column of value[0], for the dither
} Rounding;

ALWAYS_INLINE void round_loop(Format format, bool dithered, bool by_col, float *codes,
                              const float *values, Rounding rounding, int64_t count) {
#pragma omp simd
    for (int32_t i = 0; i < (int32_t)count; i++) {
        const uint32_t noise = dither_noise(rounding.row_key, rounding.first_col + (uint32_t)i);
        float scaled = values[i] * rounding.factor;
        scaled = by_col ? scaled * rounding.col_factors[i] : scaled;
        codes[i] =
            dithered ? format_round_dithered(format, scaled, noise) : format_round(format, scaled);
    }
}

ALWAYS_INLINE void round_as(Format format, float *codes, const float *values, Rounding rounding,
                            int64_t count) {
    if (format_is_scaled(format) && rounding.col_factors != NULL) {
        if (rounding.dithered) {
            round_loop(format, true, true, codes, values, rounding, count);
        } else {
            round_loop(format, false, true, codes, values, rounding, count);
        }
    } else if (rounding.dithered) {
        round_loop(format, true, false, codes, values, rounding, count);
    } else {
        round_loop(format, false, false, codes, values, rounding, count);
    }
}

// Gives the codes as floats. `codes` may be `values`. Only 8-bit formats have column factors.
static void round_values(float *codes, const float *values, Rounding rounding, int64_t count) {
    WITH_FORMAT(round_as, rounding.format, codes, values, rounding, count)
}

static inline uint32_t row_key(const Dither *dither, DitherUse use, int64_t row) {
    return dither_row_key(dither->step->dither_key, dither->stream, use, dither->first_row + row);
}

// The scale that fits a row to a format.
static inline Scale scale_of(Format format, const float *values, int64_t count) {
    return scale_for_peak(format, format_is_scaled(format) ? peak_of(values, count) : 1);
}

// Counts what `rounding`, which has no column factors, does to a row.
static void tally_row(Tally *total, const float *values, Rounding rounding, int64_t count) {
    enum { CHUNK = 256 };
    Tally tally = {0};
    for (int64_t first = 0; first < count; first += CHUNK) {
        float codes[CHUNK];
        const int64_t length = min_i64(CHUNK, count - first);
        rounding.first_col = (uint32_t)first;
        round_values(codes, values + first, rounding, length);
        for (int64_t i = 0; i < length; i++) {
            tally_count(&tally, rounding.format, values[first + i] * rounding.factor, codes[i]);
        }
    }
    __atomic_fetch_add(&total->values, tally.values, __ATOMIC_RELAXED);
    __atomic_fetch_add(&total->flushed, tally.flushed, __ATOMIC_RELAXED);
    __atomic_fetch_add(&total->clipped, tally.clipped, __ATOMIC_RELAXED);
}

// Kernels walk down the rows of tensors that are too large for the caches, often through a narrow
// view whose stride the processor does not follow. So they fetch a row to come.
ALWAYS_INLINE const char *row_ahead(const Tensor *tensor, int64_t row) {
    enum { LONG_ROW = 2048 };
    return tensor_row_data(tensor,
                           min_i64(row + (tensor->cols < LONG_ROW ? 4 : 2), tensor->rows - 1));
}

// Fetches the start of that row at once.
ALWAYS_INLINE void prefetch_ahead(const Tensor *tensor, int64_t row) {
    enum { MOST_BYTES = 4096 };
    if (row + 1 < tensor->rows) {
        prefetch_bytes(row_ahead(tensor, row),
                       min_i64(tensor->cols * format_bytes(tensor->format), MOST_BYTES));
    }
}

// Whether a tensor is of a format, with only the scales that the format needs.
static inline bool is_plain(const Tensor *tensor, Format format) {
    return tensor->format == format && tensor->col_scales == NULL &&
           (tensor->row_scales != NULL) == format_is_scaled(format);
}

static inline float row_scale(const Tensor *tensor, int64_t row) {
    return tensor->row_scales != NULL ? tensor->row_scales[row] : 1;
}

// Puts a row's values, scales included, in `out`.
static void decode_row(float *out, const Tensor *tensor, int64_t row) {
    decode(tensor->format, out, tensor_row_data(tensor, row), row_scale(tensor, row), tensor->cols);
    if (tensor->col_scales != NULL) {
        multiply_by(out, tensor->col_scales, tensor->cols);
    }
}

// The same, and fetches a row to come.
static inline void load_row(float *out, const Tensor *tensor, int64_t row) {
    prefetch_ahead(tensor, row);
    decode_row(out, tensor, row);
}

// The same, except that plain floats are read where they are.
static inline const float *read_row(float *buffer, const Tensor *tensor, int64_t row) {
    if (is_plain(tensor, FORMAT_FP32)) {
        prefetch_ahead(tensor, row);
        return tensor_row_data(tensor, row);
    }
    load_row(buffer, tensor, row);
    return buffer;
}

// `values` must lie outside the tensor.
static void store_row(const Tensor *tensor, int64_t row, const float *values) {
    const Scale scale = scale_of(tensor->format, values, tensor->cols);
    if (tensor->row_scales != NULL) {
        tensor->row_scales[row] = scale.to_value;
    }
    if (tensor->tally != NULL) {
        const Rounding rounding = {.format = tensor->format, .factor = scale.to_code};
        tally_row(tensor->tally, values, rounding, tensor->cols);
    }
    void *data = tensor_row_data(tensor, row);
    if (tensor->format == FORMAT_INT8 &&
        encode_ordinary_int8(data, values, scale, tensor->cols, row_ahead(tensor, row))) {
        return;
    }
    prefetch_ahead(tensor, row);
    if (tensor->format == FORMAT_BF16 && encode_ordinary_bf16(data, values, tensor->cols)) {
        return;
    }
    WITH_FORMAT(encode_as, tensor->format, data, values, scale.to_code, tensor->cols)
}
