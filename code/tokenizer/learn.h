// Learns the merges of BPE: again and again, the commonest pair of neighbours becomes a token.
#pragma once

#include "tokenizer/bpe.h"

// `words` maps each word to its count. Ids 0 to 255 are the bytes, and merge i makes id 256 + i.
// Of equally common pairs the one met first wins. Gives `*count` merges, or lowers that if every
// word has become one token.
Status learn_merges(const Table *words, TokenPair *merges, int64_t *count);
