// The products that some release of cuBLASLt refuses or gets wrong, how its double rounds fp8, and
// the products that apply their scales.
#include "base/memory.h"
#include "base/random.h"
#include "cuda/backend.h"
#include "cuda/doubles/doubles.h"
#include "cuda/state.h"
#include "support/harness.h"

static Backend *backend;

// A matrix on the device, and its values on the host.
typedef struct {
    Tensor tensor;
    float *values; // [rows][stride]
} Mirrored;

static size_t bytes_of(const Tensor *tensor) {
    return (size_t)(tensor->rows * tensor->stride * format_bytes(tensor->format));
}

static Mirrored new_matrix(Format format, int64_t rows, int64_t cols) {
    Mirrored matrix = {.tensor = {NULL, format, rows, cols, round_up(cols, MATMUL_ALIGNMENT)}};
    ASSERT_OK(backend->ops->allocate(backend, bytes_of(&matrix.tensor), &matrix.tensor.data));
    ASSERT_OK(ALLOCATE(&matrix.values, rows * matrix.tensor.stride));
    return matrix;
}

static void free_matrix(const Mirrored *matrix) {
    backend->ops->release(backend, matrix->tensor.data, bytes_of(&matrix->tensor));
    free(matrix->values);
}

static void transfer(const Mirrored *matrix, bool to_device) {
    const Tensor *tensor = &matrix->tensor;
    const size_t size = (size_t)format_bytes(tensor->format);
    char *codes;
    ASSERT_OK(ALLOCATE(&codes, (int64_t)bytes_of(tensor)));
    if (to_device) {
        for (size_t i = 0; i < bytes_of(tensor) / size; i++) {
            const uint32_t code = format_encode(tensor->format, matrix->values[i]);
            memcpy(codes + i * size, &code, size);
        }
        backend->ops->upload(backend, tensor->data, codes, bytes_of(tensor));
    } else {
        ASSERT_OK(backend->ops->download(backend, codes, tensor->data, bytes_of(tensor)));
        for (size_t i = 0; i < bytes_of(tensor) / size; i++) {
            uint32_t code = 0;
            memcpy(&code, codes + i * size, size);
            matrix->values[i] = format_decode(tensor->format, code);
        }
    }
    free(codes);
}

// Whole numbers from -2 to 2, whose sums are exact in any order.
static Mirrored random_matrix(Format format, int64_t rows, int64_t cols, uint64_t key) {
    const Mirrored matrix = new_matrix(format, rows, cols);
    for (int64_t i = 0; i < rows * matrix.tensor.stride; i++) {
        matrix.values[i] = (float)(random_bits(key, (uint64_t)i) % 5) - 2;
    }
    transfer(&matrix, true);
    return matrix;
}

typedef struct {
    Format operands, out;
    int64_t rows, cols, terms;
    bool transposed, accumulate;
} Product;

static Mirrored random_operand(const Product *product, int64_t lines, uint64_t key) {
    return product->transposed ? random_matrix(product->operands, product->terms, lines, key)
                               : random_matrix(product->operands, lines, product->terms, key);
}

static float term_of(const Product *product, const Mirrored *operand, int64_t line, int64_t k) {
    const int64_t stride = operand->tensor.stride;
    return operand->values[product->transposed ? k * stride + line : line * stride + k];
}

// The padding of `out` must stay as it was.
static void expect_exact(const Product *product) {
    ASSERT_OK(cuda_open(0, &backend));
    const Mirrored left = random_operand(product, product->rows, 1);
    const Mirrored right = random_operand(product, product->cols, 2);
    const Mirrored out = random_matrix(product->out, product->rows, product->cols, 3);
    const float alpha = product->out == FORMAT_INT32 ? 1 : 0.5F;
    multiplier_run(as_cuda(backend)->multiplier,
                   &(Matmul){left.tensor, right.tensor, out.tensor, product->transposed,
                             product->transposed, alpha, product->accumulate});
    Mirrored actual = out;
    ASSERT_OK(ALLOCATE(&actual.values, product->rows * out.tensor.stride));
    transfer(&actual, false);
    for (int64_t at = 0; at < product->rows * out.tensor.stride; at++) {
        const int64_t i = at / out.tensor.stride;
        const int64_t j = at % out.tensor.stride;
        float expected = product->accumulate || j >= product->cols ? out.values[at] : 0;
        for (int64_t k = 0; k < product->terms && j < product->cols; k++) {
            expected += alpha * term_of(product, &left, i, k) * term_of(product, &right, j, k);
        }
        if (actual.values[at] != expected) {
            ck_abort_msg("out[%ld][%ld] is %g, not %g", i, j, actual.values[at], expected);
        }
    }
    free(actual.values);
    free_matrix(&left);
    free_matrix(&right);
    free_matrix(&out);
    backend_close(backend);
}

// The last two are the padded vocabularies of Llama 3 and Qwen 2.
static const int64_t MANY_ROWS[] = {65536, 65537, 128256, 151936};

START_TEST(an_int8_product_may_have_any_number_of_rows) {
    expect_exact(
        &(Product){FORMAT_INT8, FORMAT_INT32, MANY_ROWS[_i], 16, 16, .accumulate = _i % 2});
}
END_TEST

// The second time, the library offers nothing else unless it is forbidden to split.
START_TEST(a_sum_is_never_split_unevenly) {
    pretend_machine.capability = 90;
    pretend_machine.split_choices = _i == 0 ? 1 : 100;
    expect_exact(&(Product){FORMAT_BF16, FORMAT_FP32, 16, 32, 2050, .transposed = true});
    ck_assert_int_eq(double_counts.split_matmuls, 0);
    ck_assert_int_eq(double_counts.plans, 1 + _i);
    expect_exact(&(Product){FORMAT_BF16, FORMAT_FP32, 16, 32, 2048, .transposed = true});
    ck_assert_int_eq(double_counts.split_matmuls, 1);
}
END_TEST

static const Product THIN[] = {
    {FORMAT_INT8, FORMAT_INT32, 1, 48, 528},
    {FORMAT_INT8, FORMAT_INT32, 1, 16, 16, .accumulate = true},
    {FORMAT_E4M3, FORMAT_BF16, 1, 16, 32},
    {FORMAT_E4M3, FORMAT_FP32, 1, 32, 272},
    {FORMAT_FP16, FORMAT_FP16, 1, 7, 35, .accumulate = true},
    {FORMAT_BF16, FORMAT_FP32, 1, 9, 259, .transposed = true},
    {FORMAT_FP32, FORMAT_FP32, 1, 1, 1},
    {FORMAT_FP32, FORMAT_FP32, 5, 1, 301, .transposed = true, .accumulate = true},
};

START_TEST(a_product_with_one_row_or_column_needs_no_library) {
    expect_exact(&THIN[_i]);
    ck_assert_int_eq(double_counts.plans, 0);
}
END_TEST

// Each sum has one product of 2^13, whose last place is then 1, and `count` of 1.5 from `first` on.
static const struct {
    int capability, large_at, first, count;
    float sum;
} SHORT_SUMS[] = {
    {89, 0, 1, 15, 8192 + 15},     {90, 0, 1, 31, 8192 + 31},
    {120, 0, 1, 31, 8192 + 46.5F}, {89, 16, 0, 16, 8192 + 24},  // a group of their own
    {90, 16, 0, 16, 8192 + 16},    {90, 0, 112, 16, 8192 + 16}, // the running sum is aligned too
    {90, 0, 128, 16, 8192 + 24},                                // and has started again
};

START_TEST(the_double_cuts_fp8_sums_as_the_card_does) {
    pretend_machine.capability = SHORT_SUMS[_i].capability;
    ASSERT_OK(cuda_open(0, &backend));
    const Mirrored left = new_matrix(FORMAT_E4M3, 2, 144);
    const Mirrored right = new_matrix(FORMAT_E4M3, 16, 144);
    const Mirrored out = new_matrix(FORMAT_FP32, 2, 16);
    left.values[SHORT_SUMS[_i].large_at] = 128;
    right.values[SHORT_SUMS[_i].large_at] = 64;
    for (int k = SHORT_SUMS[_i].first; k < SHORT_SUMS[_i].first + SHORT_SUMS[_i].count; k++) {
        left.values[k] = 1.5F;
        right.values[k] = 1;
    }
    transfer(&left, true);
    transfer(&right, true);
    multiplier_run(as_cuda(backend)->multiplier,
                   &(Matmul){left.tensor, right.tensor, out.tensor, .alpha = 1});
    transfer(&out, false);
    ck_assert_float_eq(out.values[0], SHORT_SUMS[_i].sum);
    free_matrix(&left);
    free_matrix(&right);
    free_matrix(&out);
    backend_close(backend);
}
END_TEST

// Matrices for a product with scales, of which `matmul` holds views that start at row 16 and
// column 16.
typedef struct {
    Mirrored left, right, out, scales; // scales: a row for each operand
    Matmul matmul;
    bool ran;
} Scaled;

static const int64_t MARGIN = 16;

static Tensor inside(const Mirrored *matrix) {
    const Tensor *whole = &matrix->tensor;
    return tensor_cols(tensor_rows(*whole, MARGIN, whole->rows - MARGIN), MARGIN,
                       whole->cols - 2 * MARGIN);
}

static float value_inside(const Mirrored *matrix, int64_t row, int64_t col) {
    return matrix->values[(MARGIN + row) * matrix->tensor.stride + MARGIN + col];
}

static Mirrored with_margins(Format format, int64_t rows, int64_t cols, uint64_t key) {
    return random_matrix(format, rows + MARGIN, cols + 2 * MARGIN, key);
}

static Scaled open_scaled(const Product *product, int capability) {
    pretend_machine.capability = capability;
    ASSERT_OK(cuda_open(0, &backend));
    const Format right = product->operands == FORMAT_E5M2 ? FORMAT_E4M3 : product->operands;
    Scaled scaled = {
        .left = with_margins(product->operands, product->rows, product->terms, 1),
        .right = with_margins(right, product->cols, product->terms, 2),
        .out = with_margins(product->out, product->rows, product->cols, 3),
        .scales = random_matrix(FORMAT_FP32, 2, product->rows + product->cols, 4),
    };
    scaled.matmul = (Matmul){inside(&scaled.left), inside(&scaled.right), inside(&scaled.out),
                             .alpha = 0.25F, .accumulate = product->accumulate};
    scaled.matmul.left.row_scales = tensor_row_data(&scaled.scales.tensor, 0);
    scaled.matmul.right.row_scales = tensor_row_data(&scaled.scales.tensor, 1);
    return scaled;
}

static void close_scaled(const Scaled *scaled) {
    free_matrix(&scaled->left);
    free_matrix(&scaled->right);
    free_matrix(&scaled->out);
    free_matrix(&scaled->scales);
    backend_close(backend);
    ck_assert_int_eq(double_counts.live_objects, 0);
}

static void run_scaled(void *context) {
    Scaled *scaled = context;
    scaled->ran = multiplier_run_scaled(as_cuda(backend)->multiplier, &scaled->matmul);
}

static float scaled_sum(const Scaled *scaled, int64_t i, int64_t j) {
    float sum = 0;
    for (int64_t k = 0; k < scaled->matmul.left.cols; k++) {
        sum += value_inside(&scaled->left, i, k) * value_inside(&scaled->right, j, k);
    }
    const float *scales = scaled->scales.values;
    return scaled->matmul.alpha * sum * scales[i] * scales[scaled->scales.tensor.stride + j];
}

// After the product has run so many times. The margins of `out` must be as they were.
static void expect_scaled(const Scaled *scaled, int times) {
    const Tensor *whole = &scaled->out.tensor;
    Mirrored actual = scaled->out;
    ASSERT_OK(ALLOCATE(&actual.values, whole->rows * whole->stride));
    transfer(&actual, false);
    for (int64_t at = 0; at < whole->rows * whole->stride; at++) {
        const int64_t i = at / whole->stride - MARGIN;
        const int64_t j = at % whole->stride - MARGIN;
        float expected = scaled->out.values[at];
        if (times > 0 && i >= 0 && j >= 0 && j < scaled->matmul.out.cols) {
            const float sum = scaled_sum(scaled, i, j);
            expected = scaled->matmul.accumulate ? expected + (float)times * sum
                                                 : format_round(whole->format, sum);
        }
        if (actual.values[at] != expected) {
            ck_abort_msg("out[%ld][%ld] is %g, not %g", i, j, actual.values[at], expected);
        }
    }
    free(actual.values);
}

static const struct {
    int capability;
    Product product;
} SCALED[] = {
    {80, {FORMAT_INT8, FORMAT_BF16, 17, 48, 272}},
    {89, {FORMAT_INT8, FORMAT_FP32, 16, 16, 16}},
    {90, {FORMAT_INT8, FORMAT_FP32, 131, 32, 64, .accumulate = true}},
    {120, {FORMAT_INT8, FORMAT_BF16, 33, 16, 32}},
    {90, {FORMAT_E4M3, FORMAT_BF16, 17, 48, 272}},
    {90, {FORMAT_E5M2, FORMAT_FP32, 131, 32, 64, .accumulate = true}},
};

// It runs once by itself, and twice as a graph.
START_TEST(a_library_applies_the_scales_as_it_writes) {
    Scaled scaled = open_scaled(&SCALED[_i].product, SCALED[_i].capability);
    for (int times = 1; times <= 3; times++) {
        backend->ops->repeat(backend, run_scaled, &scaled);
        ck_assert(scaled.ran);
        expect_scaled(&scaled, times);
    }
    ck_assert_int_eq(double_counts.submissions, 2);
    ck_assert_int_eq(double_counts.graph_launches, 2);
    close_scaled(&scaled);
}
END_TEST

START_TEST(one_plan_serves_any_scales) {
    Scaled scaled = open_scaled(&(Product){FORMAT_E4M3, FORMAT_FP32, 16, 16, 16}, 90);
    Scaled swapped = scaled;
    swapped.matmul.left.row_scales = scaled.matmul.right.row_scales;
    swapped.matmul.right.row_scales = scaled.matmul.left.row_scales;
    run_scaled(&swapped);
    run_scaled(&scaled);
    expect_scaled(&scaled, 1);
    ck_assert_int_eq(double_counts.plans, 1);
    close_scaled(&scaled);
}
END_TEST

static const struct {
    int capability;
    Product product;
    int left_scales_offset, right_scales_offset;
} NOT_SCALED[] = {
    {100, {FORMAT_INT8, FORMAT_BF16, 16, 16, 16}},
    {89, {FORMAT_E4M3, FORMAT_BF16, 16, 16, 16}},
    {120, {FORMAT_E4M3, FORMAT_BF16, 16, 16, 16}},
    {90, {FORMAT_INT8, FORMAT_BF16, SCALED_MIN_ROWS - 1, 16, 16}},
    {90, {FORMAT_INT8, FORMAT_BF16, 16, 24, 16}},
    {90, {FORMAT_INT8, FORMAT_BF16, 16, 16, 24}},
    {90, {FORMAT_INT8, FORMAT_BF16, 16, 16, SCALED_MAX_INT8_TERMS + 16}},
    {90, {FORMAT_INT8, FORMAT_BF16, 16, 16, 16, .accumulate = true}},
    {90, {FORMAT_INT8, FORMAT_FP16, 16, 16, 16}},
    {90, {FORMAT_BF16, FORMAT_BF16, 16, 16, 16}},
    {80, {FORMAT_INT8, FORMAT_BF16, 16, 16, 16}, .right_scales_offset = 1},
    {90, {FORMAT_E4M3, FORMAT_BF16, 16, 16, 16}, .left_scales_offset = 1},
};

START_TEST(a_product_that_no_library_scales_is_left_alone) {
    Scaled scaled = open_scaled(&NOT_SCALED[_i].product, NOT_SCALED[_i].capability);
    scaled.matmul.left.row_scales += NOT_SCALED[_i].left_scales_offset;
    scaled.matmul.right.row_scales += NOT_SCALED[_i].right_scales_offset;
    ck_assert(!multiplier_should_scale(as_cuda(backend)->multiplier, &scaled.matmul));
    run_scaled(&scaled);
    ck_assert(!scaled.ran);
    expect_scaled(&scaled, 0);
    close_scaled(&scaled);
}
END_TEST

// The second call is captured, when a new plan would abort.
START_TEST(a_missing_or_refusing_library_is_no_fault) {
    pretend_machine.epilogues = _i % 2 == 0 ? EPILOGUES_MISSING : EPILOGUES_REFUSED;
    const Format operands = _i < 2 ? FORMAT_INT8 : FORMAT_E4M3;
    Scaled scaled = open_scaled(&(Product){operands, FORMAT_BF16, 16, 16, 16}, 90);
    for (int call = 0; call < 2; call++) {
        backend->ops->repeat(backend, run_scaled, &scaled);
        ck_assert(!scaled.ran);
        expect_scaled(&scaled, 0);
    }
    close_scaled(&scaled);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, an_int8_product_may_have_any_number_of_rows, 0, COUNT_OF(MANY_ROWS));
    tcase_add_loop_test(tests, a_sum_is_never_split_unevenly, 0, 2);
    tcase_add_loop_test(tests, a_product_with_one_row_or_column_needs_no_library, 0,
                        COUNT_OF(THIN));
    tcase_add_loop_test(tests, the_double_cuts_fp8_sums_as_the_card_does, 0, COUNT_OF(SHORT_SUMS));
    tcase_add_loop_test(tests, a_library_applies_the_scales_as_it_writes, 0, COUNT_OF(SCALED));
    tcase_add_test(tests, one_plan_serves_any_scales);
    tcase_add_loop_test(tests, a_product_that_no_library_scales_is_left_alone, 0,
                        COUNT_OF(NOT_SCALED));
    tcase_add_loop_test(tests, a_missing_or_refusing_library_is_no_fault, 0, 4);
}
