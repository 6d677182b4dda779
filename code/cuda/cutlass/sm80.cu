// int8 on mma.sync, through CUTLASS's 2.x interface. The epilogue is a tree of visitors, as in its
// example 47. A block takes one tile and the whole of its sums.
#include "cuda/cutlass/kernels.h"
#include "cuda/cutlass/run.cuh"

// The visitors need what comes before them.
// clang-format off
#include <cutlass/gemm/device/gemm_universal.h>
#include <cutlass/epilogue/threadblock/fusion/visitors.hpp>
#include <cutlass/gemm/kernel/default_gemm_universal_with_visitor.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

namespace octet_sm80 {

using namespace cutlass::epilogue::threadblock;
using cute::_0;
using cute::_1;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using BlockTile = GemmShape<128, 128, 64>;
using WarpTile = GemmShape<64, 64, 64>;
using Instruction = GemmShape<16, 8, 32>;
constexpr int STAGES = 5;
constexpr int EPILOGUE_STAGES = 1;
constexpr int CODES_AT_ONCE = 16;
constexpr int SUMS_AT_ONCE = 4;
constexpr auto NEAREST = cutlass::FloatRoundStyle::round_to_nearest;

// The sums reach the visitors as they would an epilogue that writes floats, whatever is written.
using Threads = OutputTileThreadLayout<BlockTile, WarpTile, float, SUMS_AT_ONCE, EPILOGUE_STAGES>;
using OutStride = cute::Stride<int64_t, _1, _0>;

// A node's arguments are those of its children, in order, and then its own.
template <typename A, typename B>
using Times = Sm80EVT<VisitorCompute<cutlass::multiplies, float, float, NEAREST>, A, B>;
template <typename A, typename B>
using Plus = Sm80EVT<VisitorCompute<cutlass::plus, float, float, NEAREST>, A, B>;
template <typename Out, typename Value>
using Store = Sm80EVT<VisitorAuxStore<Threads, Out, NEAREST, OutStride>, Value>;

using LeftScales = VisitorColBroadcast<Threads, float, cute::Stride<_1, _0, _0>>;
using RightScales = VisitorRowBroadcast<Threads, float, cute::Stride<_0, _1, _0>>;
using Scaled =
    Times<Times<Times<VisitorAccFetch, LeftScales>, RightScales>, VisitorScalarBroadcast<float>>;
using Total = Plus<Scaled, VisitorAuxLoad<Threads, float, OutStride>>;

template <typename Epilogue>
using Kernel = typename cutlass::gemm::kernel::DefaultGemmWithVisitor<
    int8_t, RowMajor, cutlass::ComplexTransform::kNone, CODES_AT_ONCE,    // left
    int8_t, ColumnMajor, cutlass::ComplexTransform::kNone, CODES_AT_ONCE, // right
    float, RowMajor, SUMS_AT_ONCE,                                        // as Threads
    int32_t, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, BlockTile, WarpTile,
    Instruction, Epilogue, cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>, STAGES,
    cutlass::arch::OpMultiplyAddSaturate, EPILOGUE_STAGES>::GemmKernel;

template <typename Out, typename Value>
const char *run(const Int8Gemm &gemm, const typename Value::Arguments &value, cudaStream_t stream) {
    using Epilogue = Store<Out, Value>;
    using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel<Epilogue>>;
    static_assert(!Gemm::kInternalTranspose, "the scales would change places");
    static_assert(sizeof(typename Kernel<Epilogue>::SharedStorage) <= 99 << 10,
                  "sm_86, 89 and 120 have no more");
    const typename Epilogue::Arguments epilogue = {
        value, {static_cast<Out *>(gemm.out), {gemm.out_stride, _1{}, _0{}}}};
    const int64_t unused = 0;
    const typename Gemm::Arguments arguments(
        cutlass::gemm::GemmUniversalMode::kGemm, {gemm.rows, gemm.cols, gemm.terms},
        1,                                                    // slice of each sum
        epilogue, gemm.left, gemm.right, nullptr, nullptr,    // C and D are the visitors'
        unused, unused, unused, unused,                       // strides of a batch
        gemm.left_stride, gemm.right_stride, unused, unused); // strides of A, B, C and D
    return run_gemm<Gemm>(arguments, stream);
}

} // namespace octet_sm80

const char *cutlass_multiply_sm80(const Int8Gemm *gemm, cudaStream_t stream) {
    using namespace octet_sm80;
    const LeftScales::Arguments left_scales = {gemm->left_scales};
    const RightScales::Arguments right_scales = {gemm->right_scales};
    const Scaled::Arguments product = {
        {{{}, left_scales, {}}, right_scales, {}}, {{gemm->alpha}}, {}};
    const Total::Arguments total = {
        product, {static_cast<float *>(gemm->out), 0, {gemm->out_stride, _1{}, _0{}}}, {}};
    switch (gemm->output) {
    case GEMM_WRITES_BF16: return run<cutlass::bfloat16_t, Scaled>(*gemm, product, stream);
    case GEMM_WRITES_FP32: return run<float, Scaled>(*gemm, product, stream);
    default: return run<float, Total>(*gemm, total, stream);
    }
}
