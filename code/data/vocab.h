// Learns a byte-level BPE tokenizer in the style of GPT-2: the 256 bytes, then a token for each
// merge, and last <|endoftext|>.
#pragma once

#include "data/documents.h"

enum { SMALLEST_VOCAB = 257 };

// Gives the text of a tokenizer.json, which the caller frees, and which does not depend on the
// number of threads. Lowers `*size` if the documents cannot fill it. Ignores their `tokenizer`.
Status vocab_learn(Documents documents, int64_t *size, char **json);
