// Learns a byte-level BPE tokenizer in the style of GPT-2: the 256 bytes, then a token for each
// merge, and last <|endoftext|>.
#pragma once

#include "data/text/documents.h"

typedef struct {
    int64_t size;
    bool for_chat; // ChatML's two tokens follow <|endoftext|>
} VocabPlan;

// Gives the text of a tokenizer.json, which the caller frees, and which does not depend on the
// number of threads. Lowers the size if the documents cannot fill it. Ignores their `tokenizer`.
Status vocab_learn(Documents documents, VocabPlan *plan, char **json);
