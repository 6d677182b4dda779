// The ids of words that were encoded before. A word lies beside its ids, so that finding them takes
// two reads from memory.
#pragma once

#include "base/table.h"
#include "tokenizer/tokens.h"

// Start from {0}.
typedef struct {
    TableSlot *slots; // `entry` is where a record starts, plus 1
    uint32_t count, slot_count;
    TokenList records; // of each word: its size, the count of its ids, the ids, and its bytes
} WordCache;

void word_cache_free(WordCache *cache);

// A word with its hash.
typedef struct {
    Text text;
    uint32_t hash;
} HashedWord;

HashedWord word_cache_hash(const WordCache *cache, Text word);  // and starts to fetch its slot
void word_cache_fetch(const WordCache *cache, HashedWord word); // starts to fetch its record

// The count of the word's ids, followed by them; or NULL.
const int32_t *word_cache_find(const WordCache *cache, HashedWord word);

// For a word that it lacks. It passes over long ones, and forgets all when it is full.
Status word_cache_add(WordCache *cache, HashedWord word, const int32_t *ids, int32_t count);
