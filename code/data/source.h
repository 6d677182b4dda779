// What a Dataset draws its sequences from: a stream of tokens, or examples for fine-tuning.
#pragma once

#include "base/size.h"
#include "data/corpus.h"
#include "data/dataset.h"
#include "data/text/jsonl.h"

// Up to length + 1 tokens, valid until the next call on their source.
typedef struct {
    const int32_t *tokens;
    int64_t count;
} Sequence;

typedef struct {
    void *state;
    bool is_marked; // it has examples, whose marks always count
    Status (*train)(void *state, int64_t position, Sequence *sequence); // in the whole run
    Status (*val)(void *state, int64_t window, Sequence *sequence);     // empty past the last
    void (*close)(void *state);
} Source;

typedef struct {
    const DataOptions *options;
    const InputList *train, *val; // these outlive the source
    Encoding encoding;
    int64_t *token_counts; // [vocab], zeroed, to be filled
} SourcePlan;

// Both fill in the sizes and the fingerprint, and the second may replace the tokenizer. If `state`
// is set, close the source even after a failure.
Status corpus_source_open(const SourcePlan *plan, DataFacts *facts, Source *opened);
Status example_source_open(const SourcePlan *plan, LineKind kind, DataFacts *facts, Source *opened);

// How many of `count` tokens or examples to hold out, for a DataOptions.val_fraction.
static inline int64_t held_out(int64_t count, double fraction, int64_t default_limit) {
    return fraction >= 0 ? count - (int64_t)((double)count * (1 - fraction))
                         : min_i64(count / 20, default_limit);
}
