// Rounds the operands once, since the tiled kernels read each of them many times.

#include "cuda/attention/problem.cuh"
#include "cuda/kernels/rows.cuh"

#include <type_traits>

namespace attention {
namespace {

// A thread's chunk of a rounded operand, and the scale of its head.
struct Rounded {
    Chunk codes;
    float scale;
};

template <Format F>
INLINE Rounded round_as(const Chunk &values, const Row &to, int column, int run) {
    Scale scale = {1, 1};
    if constexpr (F == FORMAT_E4M3) {
        const auto larger = [](float a, float b) { return peak_with(a, b); };
        scale = scale_for_peak(F, reduce_run(chunk_peak(0, values), run, larger));
    }
    const Chunk scaled = values * scale.to_code;
    store_as<F>(to, column, scaled);
    return {decode<F>(encode<F>(scaled, {}, 0)), scale.to_value};
}

INLINE Rounded round_operand(const Tensor &from, const Tensor &to, int column, int run) {
    const Chunk values = load(row_of(from, blockIdx.x), column);
    if (from.data == nullptr || from.data == to.data) {
        return {values, 1};
    }
    const Row row = row_of(to, blockIdx.x);
    switch (to.format) {
    case FORMAT_BF16: return round_as<FORMAT_BF16>(values, row, column, run);
    case FORMAT_FP16: return round_as<FORMAT_FP16>(values, row, column, run);
    default: return round_as<FORMAT_E4M3>(values, row, column, run);
    }
}

// With Bf16Row, nothing is to be rounded, and only the deltas are wanted.
template <typename R>
__global__ void pack_operands(const __grid_constant__ AttentionShape shape,
                              const __grid_constant__ Side side,
                              const __grid_constant__ Sources sources) {
    if (side.skips(blockIdx.x, side.length)) {
        return;
    }
    const HeadLane lane(shape);
    const auto rounded = [&](Operand operand) {
        const Tensor &from = sources.operands[operand];
        const int column = lane.column(operand, lane.head);
        if constexpr (std::is_same_v<R, AnyRow>) {
            return round_operand(from, side.operands[operand], column, lane.run);
        } else {
            return Rounded{R(from, blockIdx.x).load(column), 1};
        }
    };
    const Rounded scoring = rounded(SCORING);
    const Rounded carried = rounded(CARRIED);
    const bool differentiating = sources.log_sums != nullptr;
    float delta = 0;
    if (differentiating) {
        const Chunk out = R(sources.out, blockIdx.x).load(lane.column(CARRIED, lane.head));
        delta = carried.scale * run_sum(chunk_dot(carried.codes, out), lane.run);
    }
    if (side.tokens != nullptr && lane.begins_head(side.heads)) {
        const int64_t index = (int64_t)blockIdx.x * side.heads + lane.head;
        const float log2_sum = differentiating ? sources.log_sums[index] * LOG2_E : 0;
        side.tokens[index] = {{scoring.scale, carried.scale, log2_sum, delta}};
    }
}

} // namespace

void pack_side(const AttentionShape &shape, const Side &side, const Sources &sources,
               cudaStream_t stream) {
    const LaunchShape grid =
        chunk_grid(shape.sequences * side.length, (int64_t)side.heads * run_width(shape), stream);
    const bool hot = shape.format == FORMAT_BF16 && sources.operands[SCORING].data == nullptr &&
                     Bf16Row::takes(sources.operands[CARRIED]) && Bf16Row::takes(sources.out);
    launch(hot ? pack_operands<Bf16Row> : pack_operands<AnyRow>, grid, shape, side, sources);
}

} // namespace attention
