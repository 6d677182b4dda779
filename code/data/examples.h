// Fine-tuning examples, packed whole into sequences, where each attends only to itself.
#pragma once

#include "data/tokenize.h"

typedef struct Examples Examples;

// Cuts examples to length + 1 tokens, leaves out those with no answer, and says so.
Status examples_read(const Documents *documents, const ChatLayout *layout, int64_t length,
                     Examples **examples);
void examples_destroy(Examples *examples); // accepts NULL
int64_t examples_count(const Examples *examples);

// Says which columns are learnt from, and how they are laid out.
Status examples_announce(const Documents *documents, const ChatLayout *layout, int64_t count);

// Some of the examples, in their order, with as many in each sequence as fit.
typedef struct {
    const Examples *examples;
    int64_t *bounds; // [sequences + 1], in tokens; the caller frees them
    int64_t sequences, tokens;
} Packing;

Status examples_pack(const Examples *examples, int64_t first, int64_t end, Packing *packing);

// Gives the marked tokens of a sequence, at most length + 1; none for one past the last.
Status packing_read(const Packing *packing, int64_t sequence, int32_t *tokens, int64_t *count);
