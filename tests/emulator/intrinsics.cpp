#include "emulator/intrinsics.h"

namespace emulator {
namespace {

Exchange &of(void *const *operands_of_lane, unsigned lane) {
    return *static_cast<Exchange *>(operands_of_lane[lane]);
}

void give_all(void *const *operands_of_lane, uint64_t value) {
    for (unsigned lane = 0; lane < WARP_LANES; lane++) {
        of(operands_of_lane, lane).taken = value;
    }
}

} // namespace

void meet(void *const * /*operands_of_lane*/) {
}

void exchange(void *const *operands_of_lane) {
    for (unsigned lane = 0; lane < WARP_LANES; lane++) {
        Exchange &operands = of(operands_of_lane, lane);
        operands.taken = of(operands_of_lane, operands.source).given;
    }
}

void reduce_max(void *const *operands_of_lane) {
    uint64_t largest = 0;
    for (unsigned lane = 0; lane < WARP_LANES; lane++) {
        largest = max(largest, of(operands_of_lane, lane).given);
    }
    give_all(operands_of_lane, largest);
}

void ballot(void *const *operands_of_lane) {
    uint64_t votes = 0;
    for (unsigned lane = 0; lane < WARP_LANES; lane++) {
        votes |= of(operands_of_lane, lane).given << lane;
    }
    give_all(operands_of_lane, votes);
}

} // namespace emulator
