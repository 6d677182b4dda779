// What the multipliers that keep their sums in the vector registers have in common.
#pragma once

#include "cpu/kernels/matmul/panel.h"

static inline int64_t tile_rows(Packing packing) {
    (void)packing;
    return TILE_ROWS;
}

static inline void multiplier_acquire(void) {
}

static inline void multiplier_release(void) {
}
