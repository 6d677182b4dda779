// Training and validation tokens, served as batches. The inputs may be text, JSONL, our shards or
// token files made elsewhere; together they are one stream of tokens. Or else they are all JSONL
// of examples for fine-tuning. One thread at a time may use a Dataset.
#pragma once

#include "data/files/inputs.h"
#include "ops/batch.h"
#include "tokenizer/chat/chat.h"
#include "tokenizer/chat/row_form.h"
#include "tokenizer/tokenizer.h"

#include <stdbool.h>

// Start from DATA_DEFAULTS. Nothing but the tokenizer need outlive dataset_open.
typedef struct {
    Paths train; // none to only evaluate
    Paths val;   // none to hold out the end of `train`

    // How much to hold out. Negative for a twentieth, and at most 2M tokens.
    double val_fraction;

    // NULL to follow the data: shards bring their own, text gets bytes, and .bin files have none.
    const Tokenizer *tokenizer;
    bool has_trained_model; // whose tokenizer that is, so prompts must begin as they have

    RowFields fields;
    ChatOptions chat;
    int64_t vocab_size;     // 0 for the tokenizer's
    int64_t token_width;    // bits in a headerless file: 16, 32, or 0 to follow the vocabulary
    int64_t document_token; // ends documents; NO_TOKEN for the tokenizer's end token
    bool edges_at_token;    // EDGES_TOKEN of data/edges.h
    bool mask_documents;    // mark document starts in batches; otherwise all starts are 0

    int64_t length; // predictions per sequence
    int64_t batch;  // sequences per step, over all ranks
    uint64_t seed;
    int threads; // for tokenizing text; 0 for all cores
} DataOptions;

#define DATA_DEFAULTS                                                                              \
    ((DataOptions){                                                                                \
        .val_fraction = -1, .fields.text = "text", .document_token = NO_TOKEN, .batch = 1})

// The files of each, none of them in both. Free the lists even if this fails.
Status data_find_inputs(const DataOptions *options, InputList *train, InputList *val);

typedef struct {
    LineKind kind;   // no example's kind if the data is not examples
    TokenList first; // the marked tokens of the first one to be trained on
    char date[16];   // that their template was given; empty if it has no use for one
} ExampleFacts;

typedef struct {
    const Tokenizer *tokenizer; // NULL for token files that came without one
    int64_t vocab;
    int32_t document_token; // or NO_TOKEN
    bool edges_at_token;    // as asked, or since token files have no other edges
    int64_t train_tokens, val_tokens;
    int64_t epoch_sequences; // no sequence repeats within this many
    int64_t val_windows;     // 0 when there is no validation set

    ExampleFacts examples;

    // [vocab]: occurrences in a fixed sample of the training tokens, all of them up to 8M.
    const int64_t *token_counts;

    // Of the tokens and their split, and not of paths or times. Stored runs depend on it.
    uint64_t fingerprint;
} DataFacts;

typedef struct Dataset Dataset;

// Finds every fault of the input that can be found without reading all of a large token file, and
// leaves no file behind.
Status dataset_open(const DataOptions *options, Dataset **dataset);
void dataset_close(Dataset *dataset); // accepts NULL

const DataFacts *dataset_facts(const Dataset *dataset); // valid until dataset_close

// In the next two, the caller owns the batch's arrays, and sets its `sequences` and its `length`,
// which is that of the options.

// Sequences `first`.. of the global batch of `step`, both counted from 0. They depend on nothing
// but the data and the options. Any step can be asked for; rising steps are prefetched.
Status dataset_train_batch(Dataset *dataset, int64_t step, int64_t first, const Batch *batch);

// Validation windows `first`.., which between them predict every token but the first once, or of
// examples every answer. What lies past the end, whole windows included, is padding of weight 0.
Status dataset_val_batch(Dataset *dataset, int64_t first, const Batch *batch);

// The bytes of text that the predicted validation tokens stand for; 0 without a tokenizer.
Status dataset_val_bytes(Dataset *dataset, int64_t *bytes);
