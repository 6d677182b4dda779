// cuBLASLt multiplies codes, and cannot apply a scale for each row on most cards. So a product
// stays in scratch as it comes, with its operands' scales attached for the consumer to apply.
//
// 8-bit operands must run along the sum in memory, so the backward pass transposes W, X and dY as
// it quantises them. Wider operands are read in either direction where they lie.
#include "cuda/linear.h"

#include "cuda/kernels.h"
#include "cuda/state.h"

// `out` and, for dW, the tokens are padded with zeros to a multiple of this. cuBLASLt's rule is 16;
// more starts each row on a whole pair of sectors.
enum { PADDING = 64 };
_Static_assert((int)PADDING == (int)ROTATION_RUN, "a rotated line needs no other padding");

enum { MAX_INT32_TERMS = 131072 }; // of 127 * 127 each

static int64_t padded(int64_t count) {
    return round_up(count, PADDING);
}

static size_t matrix_bytes(Format format, int64_t rows, int64_t cols) {
    return size_mul(size_mul((size_t)rows, (size_t)cols), (size_t)format_bytes(format));
}

// Raises each buffer's size to what one weight needs.
static void fit_buffers(const Weight *weight, size_t bytes[LINEAR_BUFFERS]) {
    const Recipe *recipe = &weight->recipe;
    const Format matmul = recipe->matmul;
    const int64_t tokens = padded(weight->max_tokens);
    const int64_t out = padded(weight->master.rows);
    const int64_t in = weight->master.cols;
    size_t needs[LINEAR_BUFFERS] = {
        [BUFFER_X] = matrix_bytes(matmul, tokens, padded(in)),
        [BUFFER_W] = recipe->params != matmul ? matrix_bytes(matmul, out, in) : 0,
        [BUFFER_PRODUCT] = matrix_bytes(FORMAT_FP32, weight->max_tokens, out),
    };
    if (quantizers_of(recipe).y.x.rotates) {
        needs[BUFFER_X_SCALES] = matrix_bytes(FORMAT_FP32, 1, tokens);
        needs[BUFFER_X_OUTLIERS] = matrix_bytes(FORMAT_FP32, tokens, OUTLIER_CHANNELS);
    }
    if (weight->backward) {
        needs[BUFFER_DY] = matrix_bytes(matmul, tokens, out);
        needs[BUFFER_DY_T] = format_is_scaled(matmul) ? needs[BUFFER_DY] : 0;
        needs[BUFFER_DY_SCALES] = needs[BUFFER_DY_BALANCE] = needs[BUFFER_X_BALANCE] =
            matrix_bytes(FORMAT_FP32, 1, tokens);
        needs[BUFFER_DY_T_SCALES] = needs[BUFFER_X_T_SCALES] = needs[BUFFER_COLUMN_PEAKS] =
            matrix_bytes(FORMAT_FP32, 1, max_i64(out, in));
        needs[BUFFER_PRODUCT] =
            size_max(needs[BUFFER_PRODUCT], matrix_bytes(FORMAT_FP32, max_i64(tokens, out), in));
    }
    if (matmul == FORMAT_INT8 && max_i64(max_i64(tokens, out), in) > MAX_INT32_TERMS) {
        needs[BUFFER_LONG_SUMS] = needs[BUFFER_PRODUCT];
    }
    for (int i = 0; i < LINEAR_BUFFERS; i++) {
        bytes[i] = size_max(bytes[i], needs[i]);
    }
}

LinearScratch cuda_linear_scratch(Arena *arena, const Workload *workload) {
    size_t bytes[LINEAR_BUFFERS] = {0};
    for (int64_t i = 0; i < workload->weight_count; i++) {
        fit_buffers(&workload->weights[i], bytes);
    }
    LinearScratch scratch;
    for (int i = 0; i < LINEAR_BUFFERS; i++) {
        scratch.buffers[i] = arena_take(arena, 1, bytes[i]);
    }
    return scratch;
}

static void *buffer(const Backend *backend, LinearBuffer which) {
    return as_cuda(backend)->scratch.linear.buffers[which];
}

static Tensor buffer_tensor(const Backend *backend, LinearBuffer which, Format format, int64_t rows,
                            int64_t cols) {
    return (Tensor){.data = buffer(backend, which),
                    .format = format,
                    .rows = rows,
                    .cols = cols,
                    .stride = cols};
}

static Tensor with_scales(Tensor tensor, float *row_scales) {
    tensor.row_scales = row_scales;
    return tensor;
}

static const float *column_peaks(Backend *backend, const Tensor *tensor, bool one_scale) {
    float *peaks = buffer(backend, BUFFER_COLUMN_PEAKS);
    backend->ops->zero(backend, peaks, (size_t)tensor->cols * sizeof *peaks);
    cuda_column_peaks(backend, tensor, one_scale, peaks);
    return peaks;
}

// `op` needs no peaks. Returns its `to`.
static Tensor transposed(Backend *backend, QuantizeColumns op, Quantizer quantizer) {
    if (quantizer.rotates) {
        const Tensor rotated =
            buffer_tensor(backend, BUFFER_PRODUCT, FORMAT_FP32, padded(op.from.rows), op.from.cols);
        cuda_rotate_columns(backend, &op.from, &rotated);
        op.from = rotated;
    }
    op.peaks = column_peaks(backend, &op.from, quantizer.group == PER_TENSOR);
    cuda_quantize_columns(backend, &op);
    return op.to;
}

// W in the format recipe.params. The scales of an 8-bit copy include alpha.
typedef struct {
    Tensor by_row;    // [padded out, in]
    Tensor by_column; // [in, padded out]; only if 8-bit, and for the backward pass
    Tensor outliers;  // [padded out, OUTLIER_CHANNELS], without alpha; only if they are kept
} Packed;

static Packed take_packed(Arena *arena, const Weight *weight) {
    const Quantizers quantizers = quantizers_of(&weight->recipe);
    const Quantizer by_row = quantizers.y.w;
    const int64_t out = padded(weight->master.rows);
    const int64_t in = weight->master.cols;
    Packed packed = {.by_row = tensor_take(arena, by_row.format, out, quantized_terms(by_row, in))};
    if (weight->backward && format_is_scaled(quantizers.dx.w.format)) {
        packed.by_column = tensor_take(arena, quantizers.dx.w.format, in, out);
    }
    if (by_row.keeps_outliers) {
        packed.outliers = tensor_take(arena, by_row.outlier_format, out, OUTLIER_CHANNELS);
    }
    return packed;
}

static Packed packed_of(const Weight *weight) {
    return take_packed(&(Arena){.base = weight->packed}, weight);
}

size_t cuda_packed_bytes(const Backend *backend, const Weight *weight) {
    (void)backend;
    Arena counter = {0};
    take_packed(&counter, weight);
    return counter.used;
}

void cuda_pack_weight(Backend *backend, const Weight *weight) {
    const Packed packed = packed_of(weight);
    const Quantizers quantizers = quantizers_of(&weight->recipe);
    if (!format_is_scaled(quantizers.y.w.format)) {
        cuda_copy(backend, &weight->master, &packed.by_row);
        return;
    }
    const QuantizeRows rows = {
        .from = weight->master,
        .to = packed.by_row,
        .rotates = quantizers.y.w.rotates,
        .apart = packed.outliers,
        .outliers = weight->outliers,
        .alpha = weight->alpha,
    };
    cuda_quantize_rows(backend, &rows);
    if (weight->backward) {
        const QuantizeColumns op = {
            .from = weight->master, .to = packed.by_column, .alpha = weight->alpha};
        transposed(backend, op, quantizers.dx.w);
    }
}

static bool is_aligned(const Tensor *tensor) {
    return (uintptr_t)tensor->data % MATMUL_ALIGNMENT == 0 &&
           tensor->stride * format_bytes(tensor->format) % MATMUL_ALIGNMENT == 0;
}

// A tensor's values in a wide format, padded to `cols`: where they lie, if cuBLASLt can read them
// there, and otherwise in `spare`.
static Tensor values_in(Backend *backend, Format format, Tensor tensor, int64_t cols,
                        LinearBuffer spare) {
    if (tensor.format == format && tensor.cols == cols && is_aligned(&tensor)) {
        return tensor;
    }
    const Tensor copy = buffer_tensor(backend, spare, format, tensor.rows, cols);
    cuda_copy(backend, &tensor, &copy);
    return copy;
}

// A tensor's codes in the matmul's format, which holds them exactly. They keep their scales.
static Tensor codes_in(Backend *backend, Format format, Tensor tensor, LinearBuffer spare) {
    const Tensor codes = values_in(backend, format, with_scales(tensor, NULL), tensor.cols, spare);
    return with_scales(codes, tensor.row_scales);
}

// Adds up an int8 product in fp32, from slices of the sum that int32 can hold.
static Tensor multiply_in_slices(Backend *backend, const Matmul *whole) {
    const Tensor sums =
        buffer_tensor(backend, BUFFER_LONG_SUMS, FORMAT_FP32, whole->out.rows, whole->out.cols);
    for (int64_t first = 0; first < whole->left.cols; first += MAX_INT32_TERMS) {
        const int64_t terms = min_i64(MAX_INT32_TERMS, whole->left.cols - first);
        Matmul slice = *whole;
        slice.left = tensor_cols(whole->left, first, terms);
        slice.right = tensor_cols(whole->right, first, terms);
        multiplier_run(as_cuda(backend)->multiplier, &slice);
        cuda_add_product(backend, &slice.out, 1, first > 0, &sums);
    }
    return sums;
}

// The narrowest format that cuBLASLt can write, and that is as fine as the one `wanted`.
static Format product_format(const Matmul *matmul, bool has_scales, Format wanted) {
    switch (matmul->left.format) {
    case FORMAT_INT8: return FORMAT_INT32;
    case FORMAT_FP32: return FORMAT_FP32;
    case FORMAT_FP16:
        return matmul->fp16_sums || (wanted == FORMAT_FP16 && !has_scales) ? FORMAT_FP16
                                                                           : FORMAT_FP32;
    default: return wanted == FORMAT_BF16 ? FORMAT_BF16 : FORMAT_FP32;
    }
}

// Multiplies into scratch, and attaches the operands' scales. `matmul` needs no `out`.
static Tensor multiply(Backend *backend, Matmul matmul, Format wanted) {
    const Tensor *left = &matmul.left;
    const Tensor *right = &matmul.right;
    // Sums of 8-bit codes would overflow fp16.
    const bool has_scales = left->row_scales != NULL || right->row_scales != NULL;
    matmul.fp16_sums = matmul.fp16_sums && !has_scales;
    matmul.out = buffer_tensor(backend, BUFFER_PRODUCT, product_format(&matmul, has_scales, wanted),
                               matmul.left_transposed ? left->cols : left->rows,
                               matmul.right_transposed ? right->cols : right->rows);
    Tensor product = matmul.out;
    if (product.format == FORMAT_INT32 && left->cols > MAX_INT32_TERMS) {
        product = multiply_in_slices(backend, &matmul);
    } else {
        multiplier_run(as_cuda(backend)->multiplier, &matmul);
    }
    product.row_scales = left->row_scales;
    product.col_scales = right->row_scales;
    return product;
}

// left * w^T, or left * w if `w_transposed`, for a packed copy of the weight.
static Tensor multiply_by_weight(Backend *backend, const Weight *weight, Tensor left, Tensor w,
                                 bool w_transposed, Format wanted) {
    const Matmul matmul = {
        .left = left,
        .right = codes_in(backend, weight->recipe.matmul, w, BUFFER_W),
        .right_transposed = w_transposed,
        .alpha = format_is_scaled(w.format) ? 1 : weight->alpha,
        .fp16_sums = weight->recipe.fp16_sums,
    };
    return multiply(backend, matmul, wanted);
}

// The outliers' product cannot wait in scratch as a scale can, so this one is written out.
static Tensor rotated_forward(Backend *backend, const LinearForward *op, Quantizer quantizer) {
    const Weight *weight = op->weight;
    const Packed packed = packed_of(weight);
    const int64_t tokens = op->x.rows;
    QuantizeRows x = {
        .from = op->x,
        .to = buffer_tensor(backend, BUFFER_X, quantizer.format, tokens, packed.by_row.cols),
        .rotates = true,
        .apart = buffer_tensor(backend, BUFFER_X_OUTLIERS, quantizer.outlier_format, tokens,
                               OUTLIER_CHANNELS),
        .outliers = weight->outliers,
        .alpha = 1,
    };
    x.to.row_scales = buffer(backend, BUFFER_X_SCALES);
    x.to.tally = op->tally;
    cuda_quantize_rows(backend, &x);
    const Tensor product =
        multiply_by_weight(backend, weight, x.to, packed.by_row, false, op->y.format);
    cuda_add_outliers(backend,
                      &(AddOutliers){product, x.apart, packed.outliers, weight->alpha, op->y});
    return op->y;
}

Tensor cuda_linear_forward(Backend *backend, const LinearForward *op) {
    const Weight *weight = op->weight;
    const Quantizer quantizer = quantizers_of(&weight->recipe).y.x;
    if (quantizer.rotates) {
        return rotated_forward(backend, op, quantizer);
    }
    const Tensor x = codes_in(backend, weight->recipe.matmul, op->x, BUFFER_X);
    const Tensor y =
        multiply_by_weight(backend, weight, x, packed_of(weight).by_row, false, op->y.format);
    return tensor_cols(y, 0, weight->master.rows);
}

static Dither dither_of(const LinearBackward *op, Quantizer quantizer) {
    return quantizer.dithers ? op->dither : (Dither){0};
}

static bool is_balanced(const LinearBackward *op) {
    return op->dw.data != NULL &&
           quantizers_of(&op->weight->recipe).dw.dy.group == PER_BALANCED_LINE;
}

// dY as dX's 8-bit operand. The same pass leaves the balancing factors for dW.
static Tensor quantized_gradient(Backend *backend, const LinearBackward *op) {
    const Quantizer quantizer = quantizers_of(&op->weight->recipe).dx.dy;
    QuantizeRows rows = {
        .from = op->dy,
        .to = buffer_tensor(backend, BUFFER_DY, quantizer.format, op->dy.rows, padded(op->dy.cols)),
        .rotates = quantizer.rotates,
        .alpha = 1,
        .fixed_peak = quantizer.group == PER_TENSOR ? column_peaks(backend, &op->dy, true) : NULL,
        .dither = dither_of(op, quantizer),
        .x = is_balanced(op) ? op->x : (Tensor){0},
        .gradient_factors = buffer(backend, BUFFER_DY_BALANCE),
        .input_factors = buffer(backend, BUFFER_X_BALANCE),
    };
    rows.to.row_scales = buffer(backend, BUFFER_DY_SCALES);
    rows.to.tally = op->tally;
    cuda_quantize_rows(backend, &rows);
    return rows.to;
}

static void scaled_weight_gradient(Backend *backend, const LinearBackward *op) {
    const Quantizers quantizers = quantizers_of(&op->weight->recipe);
    const int64_t tokens = padded(op->dy.rows);
    QuantizeColumns dy = {
        .from = op->dy,
        .to = buffer_tensor(backend, BUFFER_DY_T, quantizers.dw.dy.format, padded(op->dy.cols),
                            tokens),
        .alpha = 1,
        .dither = dither_of(op, quantizers.dw.dy),
    };
    QuantizeColumns x = {
        .from = op->x,
        .to = buffer_tensor(backend, BUFFER_X, quantizers.dw.x.format, op->x.cols, tokens),
        .alpha = 1,
    };
    dy.to.row_scales = buffer(backend, BUFFER_DY_T_SCALES);
    x.to.row_scales = buffer(backend, BUFFER_X_T_SCALES);
    if (is_balanced(op)) {
        dy.from.row_scales = buffer(backend, BUFFER_DY_BALANCE);
        x.from.row_scales = buffer(backend, BUFFER_X_BALANCE);
    }
    Matmul matmul = {.alpha = 1};
    matmul.left = transposed(backend, dy, quantizers.dw.dy);
    matmul.right = transposed(backend, x, quantizers.dw.x);
    const Tensor product = multiply(backend, matmul, FORMAT_FP32);
    cuda_add_product(backend, &product, op->weight->alpha, op->accumulate, &op->dw);
}

// dY as the operand of a 16- or 32-bit matmul.
static Tensor wide_gradient(Backend *backend, const LinearBackward *op) {
    const Format format = op->weight->recipe.matmul;
    const int64_t out = padded(op->dy.cols);
    if (op->tally != NULL) {
        // A copy of its own, without the padding, does the counting.
        Tensor counted = buffer_tensor(backend, BUFFER_DY, format, op->dy.rows, out);
        counted.cols = op->dy.cols;
        counted.tally = op->tally;
        cuda_copy(backend, &op->dy, &counted);
    }
    return values_in(backend, format, op->dy, out, BUFFER_DY);
}

static void wide_weight_gradient(Backend *backend, const LinearBackward *op, Tensor dy) {
    Matmul matmul = {
        .left = dy,
        .right = values_in(backend, dy.format, op->x, op->x.cols, BUFFER_X),
        .left_transposed = true,
        .right_transposed = true,
        .alpha = op->weight->alpha,
    };
    if (op->dw.rows == dy.cols && is_aligned(&op->dw)) {
        matmul.out = op->dw;
        matmul.accumulate = op->accumulate;
        multiplier_run(as_cuda(backend)->multiplier, &matmul);
    } else {
        const Tensor product = multiply(backend, matmul, FORMAT_FP32);
        cuda_add_product(backend, &product, 1, op->accumulate, &op->dw);
    }
}

// dW comes first, because it passes through the scratch in which dX must stay.
Tensor cuda_linear_backward(Backend *backend, const LinearBackward *op) {
    const Weight *weight = op->weight;
    const bool scaled = format_is_scaled(weight->recipe.matmul);
    const Tensor dy = scaled ? quantized_gradient(backend, op) : wide_gradient(backend, op);
    if (op->dw.data != NULL && scaled) {
        scaled_weight_gradient(backend, op);
    } else if (op->dw.data != NULL) {
        wide_weight_gradient(backend, op, dy);
    }
    if (op->dx.data == NULL) {
        return op->dx;
    }
    const Packed packed = packed_of(weight);
    const bool by_row = packed.by_column.data == NULL;
    return multiply_by_weight(backend, weight, dy, by_row ? packed.by_row : packed.by_column,
                              by_row, op->dx.format);
}
