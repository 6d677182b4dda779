#include "cuda/doubles/gemm.h"

#include "num/format.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace doubles {
namespace {

// A row of the manual's tables. The rest of their rows are of no use to octet, and are refused.
struct Types {
    cublasComputeType_t compute;
    cudaDataType scale, a, b, d;
};

constexpr Types SUPPORTED[] = {
    {CUBLAS_COMPUTE_16F, CUDA_R_16F, CUDA_R_16F, CUDA_R_16F, CUDA_R_16F},
    {CUBLAS_COMPUTE_32I, CUDA_R_32I, CUDA_R_8I, CUDA_R_8I, CUDA_R_32I},
    {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_16BF, CUDA_R_16BF, CUDA_R_16BF},
    {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_16BF, CUDA_R_16BF, CUDA_R_32F},
    {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_16F, CUDA_R_16F, CUDA_R_16F},
    {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_16F, CUDA_R_16F, CUDA_R_32F},
    {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_32F, CUDA_R_32F, CUDA_R_32F},
    {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_8F_E4M3, CUDA_R_8F_E4M3, CUDA_R_16BF},
    {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_8F_E4M3, CUDA_R_8F_E4M3, CUDA_R_32F},
    {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_8F_E4M3, CUDA_R_8F_E5M2, CUDA_R_16BF},
    {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_8F_E4M3, CUDA_R_8F_E5M2, CUDA_R_32F},
    {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_8F_E5M2, CUDA_R_8F_E4M3, CUDA_R_16BF},
    {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_8F_E5M2, CUDA_R_8F_E4M3, CUDA_R_32F},
};

Format format_of(cudaDataType type) {
    switch (type) {
    case CUDA_R_16BF: return FORMAT_BF16;
    case CUDA_R_16F: return FORMAT_FP16;
    case CUDA_R_8F_E4M3: return FORMAT_E4M3;
    case CUDA_R_8F_E5M2: return FORMAT_E5M2;
    case CUDA_R_8I: return FORMAT_INT8;
    case CUDA_R_32I: return FORMAT_INT32;
    default: return FORMAT_FP32;
    }
}

float read_element(Format format, const void *data, int64_t index) {
    switch (format_bytes(format)) {
    case 1: return format_decode(format, static_cast<const uint8_t *>(data)[index]);
    case 2: return format_decode(format, static_cast<const uint16_t *>(data)[index]);
    default: return format_decode(format, static_cast<const uint32_t *>(data)[index]);
    }
}

// Unlike format_round, the library lets a value overflow to infinity.
float rounded(Format format, float x) {
    return format == FORMAT_FP16 && fabsf(x) >= 65520 ? x * INFINITY : format_round(format, x);
}

// An operand's rows of op(A) or columns of op(B), each as a run of floats.
std::vector<float> along_the_sum(const Layout &layout, const void *data, bool stored_so) {
    const Format format = format_of(layout.type);
    std::vector<float> values(layout.rows * layout.cols);
    for (int64_t col = 0; col < layout.cols; col++) {
        for (int64_t row = 0; row < layout.rows; row++) {
            values[stored_so ? col * layout.rows + row : row * layout.cols + col] =
                read_element(format, data, col * layout.ld + row);
        }
    }
    return values;
}

// Lanes of their own let the compiler vectorise it.
__attribute__((no_sanitize("address", "undefined"))) float dot(const float *a, const float *b,
                                                               int64_t terms) {
    constexpr int LANES = 16;
    float sums[LANES] = {};
    int64_t first = 0;
    for (; first + LANES <= terms; first += LANES) {
        for (int lane = 0; lane < LANES; lane++) {
            sums[lane] += a[first + lane] * b[first + lane];
        }
    }
    float sum = 0;
    for (; first < terms; first++) {
        sum += a[first] * b[first];
    }
    return std::accumulate(sums, sums + LANES, sum);
}

// A tensor core adds 16 terms at a time to its fp16 sum.
float fp16_dot(const float *a, const float *b, int64_t terms) {
    float sum = 0;
    for (int64_t first = 0; first < terms; first += 16) {
        sum = rounded(FORMAT_FP16,
                      sum + dot(a + first, b + first, std::min<int64_t>(16, terms - first)));
    }
    return sum;
}

// Wraps, as the hardware does. fp32 holds a sum of 1,024 such terms exactly.
uint32_t integer_dot(const float *a, const float *b, int64_t terms) {
    uint32_t sum = 0;
    for (int64_t first = 0; first < terms; first += 1024) {
        sum += static_cast<int>(dot(a + first, b + first, std::min<int64_t>(1024, terms - first)));
    }
    return sum;
}

void write_element(Format format, void *data, int64_t index, float value) {
    const uint32_t code = format_encode(format, rounded(format, value));
    memcpy(static_cast<char *>(data) + index * format_bytes(format), &code, format_bytes(format));
}

int64_t terms_of(const Gemm &gemm) {
    return gemm.description.a_operation == CUBLAS_OP_T ? gemm.a.rows : gemm.a.cols;
}

bool shapes_agree(const Gemm &gemm) {
    const bool a_transposed = gemm.description.a_operation == CUBLAS_OP_T;
    const bool b_transposed = gemm.description.b_operation == CUBLAS_OP_T;
    return (a_transposed ? gemm.a.cols : gemm.a.rows) == gemm.d.rows &&
           (b_transposed ? gemm.b.rows : gemm.b.cols) == gemm.d.cols &&
           (b_transposed ? gemm.b.cols : gemm.b.rows) == terms_of(gemm);
}

// int8 needs multiples of 4 elements, and fp8 multiples of 16 bytes. Both need "TN".
bool meets_8_bit_rules(const Gemm &gemm) {
    const auto aligned = [&](const Layout &layout) {
        const int64_t multiple = gemm.a.type == CUDA_R_8I ? 4 : 16 / layout.element_bytes();
        return layout.rows % multiple == 0 && layout.ld % multiple == 0;
    };
    return gemm.description.a_operation == CUBLAS_OP_T &&
           gemm.description.b_operation == CUBLAS_OP_N && aligned(gemm.a) && aligned(gemm.b) &&
           aligned(gemm.d);
}

} // namespace

size_t Layout::element_bytes() const {
    return format_bytes(format_of(type));
}

size_t Layout::span_bytes() const {
    return ((cols - 1) * ld + rows) * element_bytes();
}

cublasStatus_t check_gemm(const Gemm &gemm, int capability) {
    if (!shapes_agree(gemm)) {
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    const bool listed = std::any_of(std::begin(SUPPORTED), std::end(SUPPORTED), [&](Types types) {
        return types.compute == gemm.description.compute_type &&
               types.scale == gemm.description.scale_type && types.a == gemm.a.type &&
               types.b == gemm.b.type && types.d == gemm.d.type;
    });
    const bool is_8_bit = gemm.a.element_bytes() == 1;
    const bool is_fp8 = is_8_bit && gemm.a.type != CUDA_R_8I;
    if (!listed || (is_8_bit && !meets_8_bit_rules(gemm)) || (is_fp8 && capability < 89)) {
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    return CUBLAS_STATUS_SUCCESS;
}

double read_scalar(const Gemm &gemm, const void *scalar) {
    return read_element(format_of(gemm.description.scale_type), scalar, 0);
}

void compute_gemm(const Gemm &gemm, double alpha, const void *a, const void *b, double beta,
                  void *d) {
    const Description &description = gemm.description;
    const auto rows = along_the_sum(gemm.a, a, description.a_operation == CUBLAS_OP_T);
    const auto cols = along_the_sum(gemm.b, b, description.b_operation == CUBLAS_OP_N);
    const int64_t terms = terms_of(gemm);
    const Format format = format_of(gemm.d.type);
    const auto float_dot = description.compute_type == CUBLAS_COMPUTE_16F ? fp16_dot : dot;
    for (int64_t j = 0; j < gemm.d.cols; j++) {
        for (int64_t i = 0; i < gemm.d.rows; i++) {
            const float *row = &rows[i * terms];
            const float *col = &cols[j * terms];
            const int64_t index = j * gemm.d.ld + i;
            if (format == FORMAT_INT32) {
                uint32_t &sum = static_cast<uint32_t *>(d)[index];
                sum = static_cast<int>(alpha) * integer_dot(row, col, terms) +
                      static_cast<int>(beta) * sum;
            } else {
                const double old = beta != 0 ? beta * read_element(format, d, index) : 0;
                write_element(format, d, index, alpha * float_dot(row, col, terms) + old);
            }
        }
    }
}

} // namespace doubles
