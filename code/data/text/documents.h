// Streams the documents of files of text or rows through a team of threads, with a progress bar.
#pragma once

#include "data/files/inputs.h"
#include "data/text/jsonl.h"
#include "tokenizer/tokenizer.h"

typedef struct {
    const Input *inputs;
    int64_t input_count;
    RowFields fields;
    const Tokenizer *tokenizer; // decides where a long text may be cut
    int threads;                // 0 for all cores
} Documents;

// How many threads will work on them.
int documents_workers(const Documents *documents);

// Where a text lies in its document.
typedef struct {
    bool continues, ends;
} DocumentPart;

typedef struct {
    void *context;

    // Runs on many threads at once. A document may come in parts, on different workers.
    Status (*take)(void *context, int worker, Text text, DocumentPart part);

    // Optional. Runs on one thread at a time and in the order of the input, to collect what a
    // worker has taken since its last commit.
    Status (*commit)(void *context, int worker);

    // Optional. Takes each line of JSONL whole, in place of `take`; text files are then refused.
    Status (*take_line)(void *context, int worker, const json_t *line);
} DocumentSink;

// Leaves out empty documents. The error is the earliest in the input, for any number of threads.
Status documents_read(const Documents *documents, const DocumentSink *sink);

// The kind of the very first row, if the data starts with rows in a file that can be read twice.
Status documents_first_kind(const Documents *documents, LineKind *kind);
