// Input files of any kind as one long array of tokens, which threads can read at any place.
#pragma once

#include "data/edges.h"
#include "data/files/shard.h"
#include "data/text/documents.h"

// How files become ids.
typedef struct {
    const Tokenizer *tokenizer; // may be NULL if all inputs are .bin files
    int64_t vocab;
    Edges edges;
    bool lacks_starts;  // the documents have no start token, though prompts get one
    int64_t token_bits; // of headerless files; 0 to follow the vocabulary
    RowFields fields;
    int threads;
} Encoding;

static inline Documents encoding_documents(const Encoding *encoding, const Input *inputs,
                                           int64_t count) {
    return (Documents){inputs, count, encoding->fields, encoding->tokenizer, encoding->threads};
}

typedef struct Corpus Corpus;

// Tokenizes the documents, and reads only the headers of token files. Borrows the inputs' paths.
Status corpus_open(const InputList *inputs, const Encoding *encoding, Corpus **corpus);
void corpus_close(Corpus *corpus); // accepts NULL

// Leaves out the end token that we put after the very last document.
Status corpus_drop_last_end(Corpus *corpus);

int64_t corpus_tokens(const Corpus *corpus);

// Of all tokens of the documents and shards, and the sizes of .bin files.
uint64_t corpus_fingerprint(const Corpus *corpus);

// The ids carry the mark TOKEN_IS_FIRST. Fails, naming the file and the place, on damage or an id
// outside the vocabulary.
Status corpus_read(const Corpus *corpus, FrameReader *reader, int64_t first, int64_t count,
                   int32_t *ids);
