// The products that some release of cuBLASLt refuses or gets wrong, and how its double rounds fp8.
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

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, an_int8_product_may_have_any_number_of_rows, 0, COUNT_OF(MANY_ROWS));
    tcase_add_loop_test(tests, a_sum_is_never_split_unevenly, 0, 2);
    tcase_add_loop_test(tests, a_product_with_one_row_or_column_needs_no_library, 0,
                        COUNT_OF(THIN));
    tcase_add_loop_test(tests, the_double_cuts_fp8_sums_as_the_card_does, 0, COUNT_OF(SHORT_SUMS));
}
