// The shipped Sweep with an engine that moves and multiplies nothing, so that a model's real shape
// takes the emulator well under a second.

#include "emulator/attention_blocks.h"

#include "cuda/attention/sweep.cuh"

#include <algorithm>
#include <vector>

namespace attention {
namespace {

// It has the rows and columns of the tensor cores' engine, and the narrowest tiles.
struct Idle {
    static constexpr int WIDTH = 32, ROW_BYTES = 64, WARPS = 8, FETCH_WIDTH = WIDTH;
    static constexpr bool MAY_SCALE = false;

    static constexpr int columns(bool /*backward*/) {
        return 32;
    }

    static Format format(const AttentionShape & /*shape*/) {
        return FORMAT_BF16;
    }

    template <typename... Arguments> static void fetch(const Arguments &.../*arguments*/) {
    }

    static void fetch_token(Token * /*shared*/, const Token * /*global*/) {
    }

    static void await() {
    }
};

template <Role ROLE> __global__ void count_tiles(const Problem problem, int64_t *of_block) {
    Sweep<Idle, ROLE, true> sweep(problem);
    sweep.run(1, [&](const auto &, auto) { of_block[blockIdx.x] += lane() == 0; });
}

template <Role ROLE> std::vector<int64_t> tiles_by_block(const Problem &problem) {
    const LaunchShape grid = Sweep<Idle, ROLE, true>::grid(problem, nullptr);
    std::vector<int64_t> tiles(grid.grid.x);
    launch(count_tiles<ROLE>, grid, problem, tiles.data());
    return tiles;
}

} // namespace
} // namespace attention

AttentionLoad attention_load(const AttentionShape *shape, bool of_keys, int multiprocessors) {
    using namespace attention;
    const std::vector<int32_t> starts(shape->sequences * shape->length);
    std::vector<Token> tokens(starts.size() * shape->heads);
    const Side queries = {{}, {}, tokens.data(), (int)shape->length, (int)shape->heads};
    const Side keys = {{}, {}, nullptr, (int)shape->length, (int)shape->kv_heads};
    const Problem problem = {
        *shape,        {queries, keys}, queries.heads / keys.heads, split_group(*shape),
        starts.data(), nullptr};

    std::vector<int64_t> loads(multiprocessors);
    int64_t total = 0;
    for (const int64_t tiles :
         of_keys ? tiles_by_block<KEYS>(problem) : tiles_by_block<QUERIES>(problem)) {
        *std::min_element(loads.begin(), loads.end()) += tiles;
        total += tiles;
    }
    return {total, *std::max_element(loads.begin(), loads.end())};
}
