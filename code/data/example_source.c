#include "base/hash.h"
#include "base/memory.h"
#include "base/random.h"
#include "data/examples.h"
#include "data/source.h"

enum { DEFAULT_VAL_LIMIT = 2000 }; // examples

typedef struct {
    uint64_t key;
    ChatLayout layout;
    Examples *train_examples, *val_examples;
    Packing train, val;
    TokenList first;
    int32_t *tokens; // room for a sequence
} ExampleSource;

static Status read_sequence(ExampleSource *source, const Packing *packing, int64_t index,
                            Sequence *sequence) {
    sequence->tokens = source->tokens;
    return packing_read(packing, index, source->tokens, &sequence->count);
}

// Stored runs depend on this order.
static Status train_sequence(void *state, int64_t position, Sequence *sequence) {
    ExampleSource *source = state;
    const uint64_t count = (uint64_t)source->train.sequences;
    const uint64_t key = random_bits(source->key, (uint64_t)position / count);
    const uint64_t index = random_permute(key, (uint64_t)position % count, count);
    return read_sequence(source, &source->train, (int64_t)index, sequence);
}

static Status val_sequence(void *state, int64_t window, Sequence *sequence) {
    ExampleSource *source = state;
    return read_sequence(source, &source->val, window, sequence);
}

static void close_source(void *state) {
    ExampleSource *source = state;
    free(source->tokens);
    free(source->first.ids);
    free(source->train.bounds);
    free(source->val.bounds);
    examples_destroy(source->train_examples);
    examples_destroy(source->val_examples);
    chat_layout_close(&source->layout);
    free(source);
}

static Status read_examples(const SourcePlan *plan, const InputList *inputs,
                            const ChatLayout *layout, Examples **examples) {
    for (int64_t i = 0; i < inputs->count; i++) {
        if (inputs->items[i].kind != INPUT_DOCUMENTS) {
            return BAD_INPUT("%s holds tokens, which cannot be mixed with examples",
                             inputs->items[i].path);
        }
    }
    const Documents documents = encoding_documents(&plan->encoding, inputs->items, inputs->count);
    return examples_read(&documents, layout, plan->options->length, examples);
}

static Status split(ExampleSource *source, const DataOptions *options) {
    const int64_t count = examples_count(source->train_examples);
    if (options->val.count > 0) {
        TRY(examples_pack(source->train_examples, 0, count, &source->train));
        return examples_pack(source->val_examples, 0, examples_count(source->val_examples),
                             &source->val);
    }
    const int64_t kept = count - held_out(count, options->val_fraction, DEFAULT_VAL_LIMIT);
    if (kept == 0) {
        return BAD_INPUT("too little training data: data.val_fraction leaves none of the %lld "
                         "example(s) in %s; add more, or set it to 0",
                         (long long)count, options->train.items[0]);
    }
    TRY(examples_pack(source->train_examples, 0, kept, &source->train));
    return examples_pack(source->train_examples, kept, count, &source->val);
}

static Status survey(ExampleSource *source, const Packing *packing, int64_t *token_counts,
                     uint64_t *fingerprint) {
    *fingerprint = hash_number((uint64_t)packing->sequences, *fingerprint);
    for (int64_t index = 0; index < packing->sequences; index++) {
        Sequence sequence;
        TRY(read_sequence(source, packing, index, &sequence));
        *fingerprint =
            hash_bytes(sequence.tokens, (size_t)sequence.count * sizeof(int32_t), *fingerprint);
        for (int64_t i = 0; token_counts != NULL && i < sequence.count; i++) {
            token_counts[sequence.tokens[i] & TOKEN_ID_MASK]++;
        }
    }
    return STATUS_OK;
}

static Status describe(ExampleSource *source, const SourcePlan *plan, ExampleFacts *facts) {
    Sequence sequence;
    TRY(read_sequence(source, &source->train, 0, &sequence));
    int64_t end = min_i64(1, sequence.count);
    while (end < sequence.count && (sequence.tokens[end] & TOKEN_IS_FIRST) == 0) {
        end++;
    }
    TRY(tokens_append(&source->first, sequence.tokens, end));
    facts->first = source->first;
    const ChatTemplate *template = &source->layout.template;
    if (template->uses_date) {
        strftime(facts->date, sizeof facts->date, "%Y-%m-%d", &template->today);
    }
    const InputList *inputs = plan->train->count > 0 ? plan->train : plan->val;
    const Documents documents = encoding_documents(&plan->encoding, inputs->items, inputs->count);
    return examples_announce(&documents, &source->layout,
                             examples_count(source->train_examples) +
                                 examples_count(source->val_examples));
}

Status example_source_open(const SourcePlan *plan, LineKind kind, DataFacts *facts,
                           Source *opened) {
    ExampleSource *source;
    TRY(ALLOCATE(&source, 1));
    *opened = (Source){source, true, train_sequence, val_sequence, close_source};
    source->key = random_bits(plan->options->seed, RANDOM_DATA_ORDER);
    const DataOptions *options = plan->options;
    ChatLayout *layout = &source->layout;
    TRY(chat_layout_open(facts->tokenizer, kind, &options->fields, &options->chat, layout));
    facts->tokenizer = layout->tokenizer;
    TRY(read_examples(plan, plan->train, layout, &source->train_examples));
    TRY(read_examples(plan, plan->val, layout, &source->val_examples));
    TRY(split(source, plan->options));
    TRY(ALLOCATE(&source->tokens, plan->options->length + 1));
    TRY(survey(source, &source->train, plan->token_counts, &facts->fingerprint));
    TRY(survey(source, &source->val, NULL, &facts->fingerprint));
    facts->train_tokens = source->train.tokens;
    facts->val_tokens = source->val.tokens;
    facts->epoch_sequences = source->train.sequences;
    facts->val_windows = source->val.sequences;
    facts->examples.kind = kind;
    return describe(source, plan, &facts->examples);
}
