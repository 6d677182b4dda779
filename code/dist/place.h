// A rank's place among the ranks, and the share of some work that falls to it.
#pragma once

#include "base/size.h"

// Zeros stand for a rank that is alone.
typedef struct {
    int rank, ranks;
} RankPlace;

typedef struct {
    int64_t first, count;
} Span;

// Deals `count` things out in order. The first ranks take one more if they do not divide evenly, so
// no rank's share grows when `count` shrinks.
static inline Span share_of(RankPlace place, int64_t count) {
    const int64_t ranks = max_i64(place.ranks, 1);
    const int64_t each = count / ranks;
    const int64_t left_over = count % ranks;
    return (Span){place.rank * each + min_i64(place.rank, left_over),
                  each + (place.rank < left_over)};
}
