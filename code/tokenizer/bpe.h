// Byte-pair encoding of one word: start from its bytes or characters, and keep joining the pair of
// neighbours whose merge has the lowest rank, leftmost first.
#pragma once

#include "base/heap.h"
#include "base/table.h"
#include "tokenizer/characters.h"
#include "tokenizer/merges.h"

static inline Text pair_key(const TokenPair *pair) {
    return (Text){(const char *)pair, sizeof *pair};
}

// Start from {0}.
typedef struct {
    Table tokens; // bytes, or over characters the spelling -> id
    Merges ranks;
    TokenList merged;       // by rank: the token that the merge gives
    int32_t byte_ids[256];  // NO_TOKEN for a byte that the vocabulary lacks
    bool whole_words;       // a word that is a token is not taken apart: `ignore_merges`
    Characters *characters; // owned; NULL if a word starts from its bytes
} Bpe;

void bpe_free(Bpe *bpe);
Status bpe_add_merge(Bpe *bpe, TokenPair pair, int32_t merged); // in order of rank
uint64_t bpe_fingerprint(const Bpe *bpe, uint64_t seed);

// One token of a word, in a linked list.
typedef struct {
    int32_t id;
    int32_t rank;           // of its merge with the next
    int32_t previous, next; // places, or -1
} Symbol;

// Working memory, kept between words. Start from {0}.
typedef struct {
    Symbol *symbols;
    int64_t capacity;
    Heap queue;         // of the merges up to the rank `horizon`
    TokenList *waiting; // by rank, the places of those beyond it; only during a long word
    TokenList spelt;    // a word's characters
    int64_t horizon;
    int64_t skipped_bytes; // which have no token
} BpeScratch;

void bpe_scratch_free(BpeScratch *scratch);

// Appends the ids of a word of n bytes, in O(n log n) time.
Status bpe_encode(const Bpe *bpe, BpeScratch *scratch, Text word, TokenList *tokens);
