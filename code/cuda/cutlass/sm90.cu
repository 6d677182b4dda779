// int8 on wgmma, through CUTLASS's collective builders. The epilogue is a tree of visitors, as in
// its example 49. Two groups of warps take whole tiles in turn, so that one's epilogue overlaps the
// other's sums.
#include "cuda/cutlass/kernels.h"
#include "cuda/cutlass/run.cuh"

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "for any target but sm_90a, CUTLASS builds kernels that compute nothing"
#endif

namespace octet_sm90 {

using namespace cute;
using namespace cutlass::epilogue::fusion;
using cutlass::arch::OpClassTensorOp;
using cutlass::arch::Sm90;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using Tile = Shape<_128, _128, _128>;
using Cluster = Shape<_2, _1, _1>;
constexpr int ALIGNMENT_BYTES = 16;
constexpr auto NEAREST = cutlass::FloatRoundStyle::round_to_nearest;

// A node's arguments are those of its children, in order, and then its own.
template <typename A, typename B, typename Out = float>
using Times = Sm90EVT<Sm90Compute<cutlass::multiplies, Out, float, NEAREST>, A, B>;

using Scalar = Sm90ScalarBroadcast<float>;
using LeftScales = Sm90ColBroadcast<0, Tile, float, float, Stride<_1, _0, _0>, 1>; // not in vectors
using RightScales = Sm90RowBroadcast<0, Tile, float, float, Stride<_0, _1, _0>>;
template <typename Out>
using Scaled = Times<Times<Times<Sm90AccFetch, LeftScales>, RightScales>, Scalar, Out>;

// beta * out + product. CUTLASS knows this form, and does not read `out` if beta is zero.
using Total = Sm90EVT<Sm90Compute<cutlass::homogeneous_multiply_add, float, float, NEAREST>, Scalar,
                      Sm90SrcFetch<float>, Scaled<float>>;

// `Source` is void for an epilogue that can never read `out`.
template <typename Out, typename Source, typename Value> struct Kernel {
    using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
        Sm90, OpClassTensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto,
        int32_t, float,                                  // the sums, and the arithmetic on them
        Source, RowMajor, ALIGNMENT_BYTES / sizeof(Out), // C
        Out, RowMajor, ALIGNMENT_BYTES / sizeof(Out),    // D
        cutlass::epilogue::TmaWarpSpecialized, Value>::CollectiveOp;
    using Stages = cutlass::gemm::collective::StageCountAutoCarveout<static_cast<int>(
        sizeof(typename Epilogue::SharedStorage))>;
    using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
        Sm90, OpClassTensorOp, int8_t, RowMajor, ALIGNMENT_BYTES, // left
        int8_t, ColumnMajor, ALIGNMENT_BYTES,                     // right
        int32_t, Tile, Cluster, Stages,
        cutlass::gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;
    struct Type
        : cutlass::gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue,
                                               cutlass::gemm::PersistentScheduler> {};
};

// Tiles are taken in bands of so many clusters, which keeps their operands in the L2 cache. The
// scheduler pads both sides of `out` to whole bands and multiplies the padding too, so this is the
// widest band that adds at most 1/32 to the work.
static int band_width(const Int8Gemm &gemm) {
    const int64_t down = ceil_div(int64_t{gemm.rows}, size<0>(Tile{}) * size<0>(Cluster{}));
    const int64_t across = ceil_div(int64_t{gemm.cols}, size<1>(Tile{}) * size<1>(Cluster{}));
    int width = 8;
    while (round_up(down, width) * round_up(across, width) * 32 > down * across * 33) {
        width /= 2;
    }
    return width;
}

template <typename Out, typename Source, typename Value>
const char *run(const Int8Gemm &gemm, const typename Value::Arguments &value, cudaStream_t stream) {
    using Gemm =
        cutlass::gemm::device::GemmUniversalAdapter<typename Kernel<Out, Source, Value>::Type>;
    const auto rows_of = [](int64_t stride) { return make_stride(stride, _1{}, int64_t{0}); };
    typename Gemm::Arguments arguments = {
        cutlass::gemm::GemmUniversalMode::kGemm,
        {gemm.rows, gemm.cols, gemm.terms, 1},
        {gemm.left, rows_of(gemm.left_stride), gemm.right, rows_of(gemm.right_stride)},
        {value, static_cast<const Out *>(gemm.out), rows_of(gemm.out_stride),
         static_cast<Out *>(gemm.out), rows_of(gemm.out_stride)},
    };
    arguments.scheduler.max_swizzle_size = band_width(gemm);
    cutlass::KernelHardwareInfo &card = arguments.hw_info;
    if (cudaGetDevice(&card.device_id) != cudaSuccess) {
        return "there is no current device";
    }
    card.sm_count = cutlass::KernelHardwareInfo::query_device_multiprocessor_count(card.device_id);
    return run_gemm<Gemm>(arguments, stream);
}

template <typename Out> typename Scaled<Out>::Arguments product_of(const Int8Gemm &gemm) {
    const LeftScales::Arguments left_scales = {gemm.left_scales};
    const RightScales::Arguments right_scales = {gemm.right_scales};
    return {{{{}, left_scales, {}}, right_scales, {}}, {{gemm.alpha}}, {}};
}

} // namespace octet_sm90

const char *cutlass_multiply_sm90(const Int8Gemm *gemm, cudaStream_t stream) {
    using namespace octet_sm90;
    using Bf16 = cutlass::bfloat16_t;
    if (gemm->output == GEMM_WRITES_BF16) {
        return run<Bf16, void, Scaled<Bf16>>(*gemm, product_of<Bf16>(*gemm), stream);
    }
    const float beta = gemm->output == GEMM_ADDS_TO_FP32 ? 1 : 0;
    return run<float, float, Total>(*gemm, {{{beta}}, {}, product_of<float>(*gemm), {}}, stream);
}
