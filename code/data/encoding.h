// Settles the tokenizer, the vocabulary and the edges of documents from the options and the files.
#pragma once

#include "data/corpus.h"
#include "data/dataset.h"

// A tokenizer that had to be opened is also left in `owned`, for the caller to destroy.
Status encoding_choose(const DataOptions *options, const InputList *train, const InputList *val,
                       Encoding *encoding, Tokenizer **owned);
