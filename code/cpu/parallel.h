// Loops that the threads share.
//
// Each thread starts on its own run of the indices, and helps the others when that is done. So from
// one operation to the next it mostly meets the rows that are in its own cache, and a slow thread
// holds up no other.
#pragma once

#include "base/size.h"

#include <omp.h>
#include <stdatomic.h>

enum { MOST_HANDS = 16 }; // more threads than this share their runs

// The indices from 0 to `count`, in as many equal runs as there are hands.
typedef struct {
    int64_t count, chunk;
    int threads;
    struct {
        _Alignas(64) _Atomic int64_t taken; // indices, from the start of the run
    } hands[MOST_HANDS];
} Deal;

// One thread's latest chunk.
typedef struct {
    int64_t first, end;
    int emptied; // hands, from its own on
} Turn;

static inline bool take_turn(Deal *deal, Turn *turn) {
    const int hands = (int)min_i64(deal->threads, MOST_HANDS);
    const int own = omp_get_thread_num() * hands / deal->threads;
    for (; turn->emptied < hands; turn->emptied++) {
        const int hand = (own + turn->emptied) % hands;
        const int64_t end = deal->count * (hand + 1) / hands;
        turn->first =
            deal->count * hand / hands +
            atomic_fetch_add_explicit(&deal->hands[hand].taken, deal->chunk, memory_order_relaxed);
        turn->end = min_i64(turn->first + deal->chunk, end);
        if (turn->first < end) {
            return true;
        }
    }
    return false;
}

// NOLINTBEGIN(bugprone-macro-parentheses): `index` is being declared
#define PRAGMA(text) _Pragma(#text)

// Opens a parallel region on the back end's threads.
#define PARALLEL(cpu) PRAGMA(omp parallel num_threads((cpu)->threads))

// A Deal of `indices`, `at_once` at a time. A single chunk wakes no other thread.
#define DEAL(cpu, indices, at_once)                                                                \
    {                                                                                              \
        .count = (indices), .chunk = (at_once),                                                    \
        .threads = (indices) > (at_once) ? (cpu)->threads : 1                                      \
    }

// Opens a parallel region for a Deal. Inside it, FOR_DEALT loops over a thread's indices.
#define PARALLEL_DEAL(deal) PRAGMA(omp parallel num_threads((deal).threads))
#define FOR_DEALT(deal, index)                                                                     \
    for (Turn turn = {0}; take_turn(&(deal), &turn);)                                              \
        for (int64_t index = turn.first; index < turn.end; index++)

// All three in one.
// clang-format off
#define PARALLEL_FOR(cpu, index, count, chunk)                                                     \
    for (Deal deal = DEAL(cpu, count, chunk); deal.threads > 0; deal.threads = 0)                  \
        PARALLEL_DEAL(deal) FOR_DEALT(deal, index)
// clang-format on
// NOLINTEND(bugprone-macro-parentheses)
