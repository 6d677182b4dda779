// code/cuda/cutlass/gemm.h. CUTLASS checks no pointer, so whatever that header rules out aborts.

#include "cuda/cutlass/gemm.h"
#include "cuda/doubles/device.h"
#include "cuda/doubles/gemm.h"

using namespace doubles;

namespace {

// As cuBLASLt would see it: column-major, with `right` for A.
Gemm transposed(const Int8Gemm &gemm) {
    Description description = {CUBLAS_COMPUTE_32I, CUDA_R_32F, CUBLAS_OP_T, CUBLAS_OP_N};
    description.a_scales = {OUTER_VECTOR, gemm.right_scales};
    description.b_scales = {OUTER_VECTOR, gemm.left_scales};
    const cudaDataType out_type = gemm.output == GEMM_WRITES_BF16 ? CUDA_R_16BF : CUDA_R_32F;
    return {description,
            {CUDA_R_8I, gemm.terms, gemm.cols, gemm.right_stride},
            {CUDA_R_8I, gemm.terms, gemm.rows, gemm.left_stride},
            {out_type, gemm.cols, gemm.rows, gemm.out_stride}};
}

void check_matrix(const char *name, const void *data, const Layout &layout) {
    if (layout.cols < 1 || layout.rows < 1 || layout.rows % 16 != 0 || layout.ld < layout.rows ||
        layout.ld * layout.element_bytes() % 16 != 0) {
        fault("CUTLASS cannot take the shape or the stride of %s", name);
    }
    check_operand(name, data, layout.span_bytes(), 16);
}

} // namespace

int cutlass_version() {
    return pretend_machine.epilogues == EPILOGUES_MISSING ? 0 : 987;
}

const char *cutlass_multiply(int capability, const Int8Gemm *product, cudaStream_t stream) {
    cudaGetLastError();
    if (pretend_machine.epilogues == EPILOGUES_MISSING) {
        return "this octet was built without it";
    }
    if (capability != pretend_machine.capability || product->terms > INT32_MAX / (127 * 127)) {
        fault("CUTLASS was given another card's capability, or sums that may overflow");
    }
    const Int8Gemm given = *product;
    const Gemm gemm = transposed(given);
    check_matrix("left", given.left, gemm.b);
    check_matrix("right", given.right, gemm.a);
    check_matrix("out", given.out, gemm.d);
    check_operand("left_scales", given.left_scales, given.rows * sizeof(float), sizeof(float));
    check_operand("right_scales", given.right_scales, given.cols * sizeof(float), 16);
    check_apart(gemm, given.right, given.left, given.out);
    if (pretend_machine.epilogues == EPILOGUES_REFUSED) {
        return "Error Internal";
    }
    double_counts.scaled_matmuls++;
    submit(stream, [=] {
        compute_gemm(gemm, capability, given.terms, given.alpha, given.right, given.left,
                     given.output == GEMM_ADDS_TO_FP32, given.out);
    });
    return nullptr;
}
