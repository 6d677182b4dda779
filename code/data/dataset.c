#include "data/dataset.h"

#include "base/memory.h"
#include "base/size.h"
#include "data/encoding.h"
#include "data/hash.h"
#include "data/loader.h"

#include <math.h>

enum { DEFAULT_VAL_SHARE = 20, DEFAULT_VAL_LIMIT = 2000000 };

// Opening reads this many blocks of each split, evenly spread.
enum { SURVEY_BLOCKS = 256 };

typedef struct {
    const Corpus *corpus;
    TokenRange range;
} Split;

struct Dataset {
    DataFacts facts;
    int64_t length, batch;
    int32_t masking_token; // NO_TOKEN unless documents are masked
    Tokenizer *own_tokenizer;
    InputList train_inputs, val_inputs;
    Corpus *train_corpus, *val_corpus;
    Split train, val;
    int64_t *token_counts;
    Loader *loader;
    FrameReader reader;
    int32_t *ids; // room for a block or a sample
};

static int64_t held_out(int64_t tokens, double fraction) {
    if (fraction >= 0) {
        return tokens - (int64_t)((double)tokens * (1 - fraction));
    }
    const int64_t share = min_i64(tokens / DEFAULT_VAL_SHARE, DEFAULT_VAL_LIMIT);
    return share >= 2 ? share : 0; // one token alone predicts nothing
}

static Status too_little(const DataOptions *options, int64_t tokens, double fraction) {
    const int64_t sample = options->length + 1;
    int64_t needed = max_i64((int64_t)((double)sample / (1 - fmax(fraction, 0))) - 1, sample);
    for (int64_t short_by = 1; short_by > 0; needed += max_i64(short_by, 0)) {
        short_by = sample - (needed - held_out(needed, fraction));
    }
    return BAD_INPUT("too little training data: %s%s %lld tokens, and train.length = %lld needs "
                     "%lld%s; add data or lower train.length",
                     options->train.items[0],
                     options->train.count > 1 ? " and the rest have" : " has", (long long)tokens,
                     (long long)options->length, (long long)needed,
                     needed > sample ? " with the validation split" : "");
}

static Status split(Dataset *dataset, const DataOptions *options) {
    const int64_t tokens = corpus_tokens(dataset->train_corpus);
    const bool has_val_files = options->val.count > 0;
    const double fraction = has_val_files ? 0 : options->val_fraction;
    const int64_t kept = tokens - held_out(tokens, fraction);
    dataset->train = (Split){dataset->train_corpus, {0, kept}};
    dataset->val = has_val_files
                       ? (Split){dataset->val_corpus, {0, corpus_tokens(dataset->val_corpus)}}
                       : (Split){dataset->train_corpus, {kept, tokens - kept}};
    const long long val_tokens = dataset->val.range.count;
    if (options->train.count > 0 && kept <= options->length) {
        return too_little(options, tokens, fraction);
    }
    if (has_val_files && val_tokens < 2) {
        return BAD_INPUT("too little data: %s has %lld token(s), and scoring needs 2",
                         options->val.items[0], val_tokens);
    }
    if (fraction > 0 && val_tokens < 2) {
        return BAD_INPUT("data.val_fraction holds out %lld of %lld tokens, and scoring needs 2; "
                         "raise it, or set it to 0",
                         val_tokens, (long long)tokens);
    }
    return STATUS_OK;
}

// Reads up to `count` tokens from `first` on into dataset->ids, and says how many there were.
static Status read_split(Dataset *dataset, const Split *split, int64_t first, int64_t *count) {
    *count = max_i64(min_i64(*count, split->range.count - first), 0);
    return corpus_read(split->corpus, &dataset->reader, split->range.first + first, *count,
                       dataset->ids);
}

// Checks, fingerprints and perhaps counts a fixed sample, in a time that the size does not change.
static Status survey(Dataset *dataset, const Split *split, int64_t *token_counts) {
    const int64_t blocks = ceil_div(split->range.count, BLOCK_TOKENS);
    const int64_t surveyed = min_i64(blocks, SURVEY_BLOCKS);
    uint64_t *fingerprint = &dataset->facts.fingerprint;
    *fingerprint = hash_number((uint64_t)split->range.count, *fingerprint);
    if (surveyed < blocks) {
        *fingerprint = hash_number(corpus_fingerprint(split->corpus), *fingerprint);
    }
    for (int64_t i = 0; i < surveyed; i++) {
        const int64_t block = i * (blocks - 1) / max_i64(surveyed - 1, 1);
        int64_t count = BLOCK_TOKENS;
        TRY(read_split(dataset, split, block * BLOCK_TOKENS, &count));
        *fingerprint = hash_bytes(dataset->ids, (size_t)count * sizeof(int32_t), *fingerprint);
        for (int64_t t = 0; token_counts != NULL && t < count; t++) {
            token_counts[dataset->ids[t]]++;
        }
    }
    return STATUS_OK;
}

static Status check_options(const DataOptions *options) {
    if (options->train.count == 0 && options->val.count == 0) {
        return BAD_INPUT("no data is named; set data.train");
    }
    if (!(options->val_fraction < 1)) {
        return BAD_INPUT("data.val_fraction must be at least 0 and less than 1");
    }
    if (options->length < 1 || options->length > INT32_MAX || options->batch < 1) {
        return BAD_INPUT("train.length and train.batch must be from 1 to %d", INT32_MAX);
    }
    return STATUS_OK;
}

static Status open_corpora(Dataset *dataset, const DataOptions *options) {
    TRY(inputs_find(options->train, false, &dataset->train_inputs));
    TRY(inputs_find(options->val, false, &dataset->val_inputs));
    Encoding encoding;
    TRY(encoding_choose(options, &dataset->train_inputs, &dataset->val_inputs, &encoding,
                        &dataset->own_tokenizer));
    dataset->facts.tokenizer = encoding.tokenizer;
    dataset->facts.vocab = encoding.vocab;
    dataset->facts.document_token = encoding.document_token;
    dataset->masking_token = options->mask_documents ? encoding.document_token : NO_TOKEN;
    TRY(corpus_open(&dataset->train_inputs, &encoding, &dataset->train_corpus));
    return corpus_open(&dataset->val_inputs, &encoding, &dataset->val_corpus);
}

static Status fill(Dataset *dataset, const DataOptions *options) {
    DataFacts *facts = &dataset->facts;
    dataset->length = options->length;
    dataset->batch = options->batch;
    TRY(open_corpora(dataset, options));
    TRY(split(dataset, options));
    TRY(ALLOCATE(&dataset->ids, max_i64(BLOCK_TOKENS, options->length + 1)));
    TRY(ALLOCATE(&dataset->token_counts, facts->vocab));
    TRY(survey(dataset, &dataset->train, dataset->token_counts));
    TRY(survey(dataset, &dataset->val, NULL));
    facts->token_counts = dataset->token_counts;
    facts->train_tokens = dataset->train.range.count;
    facts->val_tokens = dataset->val.range.count;
    facts->val_windows = ceil_div(max_i64(facts->val_tokens - 1, 0), options->length);
    if (facts->train_tokens == 0) {
        return STATUS_OK;
    }
    const Order order = order_plan(facts->train_tokens, options->length, options->seed);
    facts->epoch_sequences = order.samples;
    return loader_create(dataset->train_corpus, &order, &dataset->loader);
}

Status dataset_open(const DataOptions *options, Dataset **dataset) {
    *dataset = NULL;
    TRY(check_options(options));
    TRY(ALLOCATE(dataset, 1));
    const Status status = fill(*dataset, options);
    if (status != STATUS_OK) {
        dataset_close(*dataset);
        *dataset = NULL;
    }
    return status;
}

void dataset_close(Dataset *dataset) {
    if (dataset == NULL) {
        return;
    }
    loader_destroy(dataset->loader);
    frame_reader_free(&dataset->reader);
    corpus_close(dataset->train_corpus);
    corpus_close(dataset->val_corpus);
    inputs_free(&dataset->train_inputs);
    inputs_free(&dataset->val_inputs);
    tokenizer_destroy(dataset->own_tokenizer);
    free(dataset->token_counts);
    free(dataset->ids);
    free(dataset);
}

const DataFacts *dataset_facts(const Dataset *dataset) {
    return &dataset->facts;
}

// Makes a sequence of `count` predictions from count + 1 ids, and pads it. The document token opens
// the next document, whose first token is thus predicted from nothing of the last.
static void fill_sequence(const Dataset *dataset, const int32_t *ids, int64_t count,
                          const Batch *batch, int64_t sequence) {
    int32_t start = 0;
    for (int64_t i = 0, at = sequence * batch->length; i < batch->length; i++, at++) {
        const bool real = i < count;
        batch->tokens[at] = real ? ids[i] : 0;
        batch->targets[at] = real ? ids[i + 1] : 0;
        batch->weights[at] = real ? 1 : 0;
        start = real && ids[i] == dataset->masking_token ? (int32_t)i : start;
        batch->starts[at] = start;
    }
}

Status dataset_train_batch(Dataset *dataset, int64_t step, int64_t first, const Batch *batch) {
    for (int64_t sequence = 0; sequence < batch->sequences; sequence++) {
        const int32_t *ids;
        TRY(loader_sample(dataset->loader, step * dataset->batch + first + sequence, &ids));
        fill_sequence(dataset, ids, dataset->length, batch, sequence);
    }
    return STATUS_OK;
}

Status dataset_val_batch(Dataset *dataset, int64_t first, const Batch *batch) {
    for (int64_t sequence = 0; sequence < batch->sequences; sequence++) {
        int64_t count = dataset->length + 1;
        TRY(read_split(dataset, &dataset->val, (first + sequence) * dataset->length, &count));
        fill_sequence(dataset, dataset->ids, count - 1, batch, sequence);
    }
    return STATUS_OK;
}

Status dataset_val_bytes(Dataset *dataset, int64_t *bytes) {
    const DataFacts *facts = &dataset->facts;
    *bytes = 0;
    int64_t count = BLOCK_TOKENS;
    for (int64_t first = 1; facts->tokenizer != NULL && first < facts->val_tokens; first += count) {
        TRY(read_split(dataset, &dataset->val, first, &count));
        for (int64_t i = 0; i < count; i++) {
            const int32_t id = dataset->ids[i];
            // A special token that parts documents is not text, whatever its name spells.
            const bool is_text = id != tokenizer_end_of_text(facts->tokenizer);
            *bytes += is_text ? (int64_t)tokenizer_token(facts->tokenizer, id).size : 0;
        }
    }
    return STATUS_OK;
}
