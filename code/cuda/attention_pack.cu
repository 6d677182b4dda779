// Rounds the operands once, since the tiled kernels read each of them many times.

#include "cuda/attention_problem.cuh"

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

__global__ void pack_operands(const __grid_constant__ AttentionShape shape,
                              const __grid_constant__ Side side,
                              const __grid_constant__ Sources sources) {
    if (side.skips(blockIdx.x, side.length)) {
        return;
    }
    const HeadLane lane(shape);
    const auto rounded = [&](Operand operand) {
        return round_operand(sources.operands[operand], side.operands[operand],
                             lane.column(operand, lane.head), lane.run);
    };
    const Rounded scoring = rounded(SCORING);
    const Rounded carried = rounded(CARRIED);
    const bool differentiating = sources.log_sums != nullptr;
    float delta = 0;
    if (differentiating) {
        const Chunk out = load(row_of(sources.out, blockIdx.x), lane.column(CARRIED, lane.head));
        delta = carried.scale * run_sum(carried.codes * out, lane.run);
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
    launch(pack_operands, grid, shape, side, sources);
}

} // namespace attention
