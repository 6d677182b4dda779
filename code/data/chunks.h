// Cuts files of documents into chunks that can be worked on separately: whole lines of JSONL, or
// parts of a text that end where the tokenizer allows.
#pragma once

#include "data/inputs.h"
#include "data/row_form.h"
#include "data/splitter.h"
#include "data/stream.h"

enum { CHUNK_BYTES = 1 << 18 }; // about; more if there is no place to cut

// Start from {0}, and free `text.bytes`.
typedef struct {
    Buffer text; // empty after the last chunk
    const char *name;
    bool is_jsonl;
    int64_t first_line; // of JSONL
    bool ends_file;
} Chunk;

// Set the first four, and leave the rest zero.
typedef struct {
    const Input *inputs;
    int64_t input_count;
    const RowFields *fields;
    const Splitter *splitter; // NULL to cut text anywhere

    int64_t opened; // inputs
    Stream *stream; // NULL between files
    Buffer pending; // read, and in no chunk yet
    bool is_jsonl;
    int64_t line;
    int64_t finished_bytes; // stored bytes of the files before this one
} Chunker;

Status chunker_next(Chunker *chunker, Chunk *chunk);
int64_t chunker_position(const Chunker *chunker); // stored bytes read, over all files
void chunker_free(Chunker *chunker);
