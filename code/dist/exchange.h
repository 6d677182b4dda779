// Sums a flat array over the ranks, a bucket at a time and compressed.
//
// Uncompressed, a bucket is the engine's own sum. Otherwise it is cut into a part for each rank,
// which receives that part from all, adds them in rank order, compresses the sum and gives it to
// all. Either way a rank sends less than twice the array's compressed size, however many there are,
// and every rank ends with the same bits.
#pragma once

#include "dist/link.h"

typedef struct {
    Compression compress;
    RankPlace place;
    const Span *spans; // the floats that are summed, in rising order
    int64_t span_count;
} ExchangePlan;

typedef struct Exchange Exchange;

// The back end's memory that exchange_create would take, and what a rank sends in one sum.
size_t exchange_bytes(const ExchangePlan *plan);
size_t exchange_sent_bytes(const ExchangePlan *plan);

// Calls the collectives of a sum, once for each size of bucket, on exchange_rehearsal_bytes of the
// back end's memory. NCCL takes memory when it first uses an algorithm, and picks that by the size.
size_t exchange_rehearsal_bytes(const ExchangePlan *plan);
Status exchange_rehearse(const ExchangePlan *plan, Collectives *all, void *memory);

// `values` is the array, in the back end's memory.
Status exchange_create(Backend *backend, Link *link, const ExchangePlan *plan, float *values,
                       Exchange **exchange);
void exchange_destroy(Exchange *exchange); // accepts NULL

// A sum is exchange_begin, then exchange_release with a `first` that falls to 0, and then the
// link's `finish`. `key` keys the dither.
void exchange_begin(Exchange *exchange, uint64_t key);

// Sends the buckets that lie from the float `first` on, once the back end's work so far is done.
void exchange_release(Exchange *exchange, int64_t first);

// What this rank's one-bit codes have missed so far, and will add to the next ones: one row, which
// is absent under other compressions. Its layout depends on the number of ranks.
Tensor exchange_error(const Exchange *exchange);
