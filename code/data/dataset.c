#include "data/dataset.h"

#include "base/memory.h"
#include "data/encoding.h"
#include "data/source.h"
#include "data/text/selection.h"
#include "tokenizer/chat/chat.h"

struct Dataset {
    DataFacts facts;
    int64_t batch;
    bool masks_documents;
    Tokenizer *own_tokenizer;
    InputList train_inputs, val_inputs;
    int64_t *token_counts;
    Source source;
};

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

static Status open_source(Dataset *dataset, const SourcePlan *plan) {
    const InputList *inputs = plan->train->count > 0 ? plan->train : plan->val;
    const Documents documents = encoding_documents(&plan->encoding, inputs->items, inputs->count);
    LineKind kind;
    TRY(documents_first_kind(&documents, &kind));
    if (is_example(kind)) {
        return example_source_open(plan, kind, &dataset->facts, &dataset->source);
    }
    return corpus_source_open(plan, &dataset->facts, &dataset->source);
}

Status data_find_inputs(const DataOptions *options, InputList *train, InputList *val) {
    TRY(inputs_select(options->train, &options->fields, false, train));
    TRY(inputs_select(options->val, &options->fields, false, val));
    return inputs_keep_apart(train, val);
}

static Status fill(Dataset *dataset, const DataOptions *options) {
    *dataset = (Dataset){.batch = options->batch, .masks_documents = options->mask_documents};
    TRY(data_find_inputs(options, &dataset->train_inputs, &dataset->val_inputs));
    SourcePlan plan = {
        .options = options, .train = &dataset->train_inputs, .val = &dataset->val_inputs};
    TRY(encoding_choose(options, plan.train, plan.val, &plan.encoding, &dataset->own_tokenizer));
    TRY(ALLOCATE(&dataset->token_counts, plan.encoding.vocab));
    plan.token_counts = dataset->token_counts;
    dataset->facts = (DataFacts){.tokenizer = plan.encoding.tokenizer,
                                 .vocab = plan.encoding.vocab,
                                 .document_token = plan.encoding.edges.end,
                                 .edges_at_token = plan.encoding.edges.rule == EDGES_TOKEN,
                                 .token_counts = dataset->token_counts};
    return open_source(dataset, &plan);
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
    if (dataset->source.state != NULL) {
        dataset->source.close(dataset->source.state);
    }
    inputs_free(&dataset->train_inputs);
    inputs_free(&dataset->val_inputs);
    tokenizer_destroy(dataset->own_tokenizer);
    free(dataset->token_counts);
    free(dataset);
}

const DataFacts *dataset_facts(const Dataset *dataset) {
    return &dataset->facts;
}

static bool is_scored(const Dataset *dataset, int32_t token) {
    return !dataset->source.is_marked || (token & TOKEN_IS_ANSWER) != 0;
}

static bool is_start(const Dataset *dataset, int32_t token) {
    return (dataset->masks_documents || dataset->source.is_marked) && (token & TOKEN_IS_FIRST) != 0;
}

static void fill_row(const Dataset *dataset, Sequence sequence, const Batch *batch, int64_t row) {
    const int32_t *tokens = sequence.tokens;
    int32_t start = 0;
    for (int64_t i = 0, at = row * batch->length; i < batch->length; i++, at++) {
        const bool real = i + 1 < sequence.count;
        batch->tokens[at] = real ? tokens[i] & TOKEN_ID_MASK : 0;
        batch->targets[at] = real ? tokens[i + 1] & TOKEN_ID_MASK : 0;
        batch->weights[at] = real && is_scored(dataset, tokens[i + 1]) ? 1 : 0;
        start = real && is_start(dataset, tokens[i]) ? (int32_t)i : start;
        batch->starts[at] = start;
    }
}

Status dataset_train_batch(Dataset *dataset, int64_t step, int64_t first, const Batch *batch) {
    const Source *source = &dataset->source;
    for (int64_t row = 0; row < batch->sequences; row++) {
        Sequence sequence;
        TRY(source->train(source->state, step * dataset->batch + first + row, &sequence));
        fill_row(dataset, sequence, batch, row);
    }
    return STATUS_OK;
}

Status dataset_val_batch(Dataset *dataset, int64_t first, const Batch *batch) {
    const Source *source = &dataset->source;
    for (int64_t row = 0; row < batch->sequences; row++) {
        Sequence sequence;
        TRY(source->val(source->state, first + row, &sequence));
        fill_row(dataset, sequence, batch, row);
    }
    return STATUS_OK;
}

// A token that starts or ends a document or an answer is not text, whatever its name spells.
static int64_t text_bytes(const Tokenizer *tokenizer, int32_t id) {
    const TokenizerUsage *usage = tokenizer_usage(tokenizer);
    const bool is_edge =
        id == tokenizer_end_of_text(tokenizer) || id == usage->end || id == usage->start;
    return is_edge ? 0 : (int64_t)tokenizer_token(tokenizer, id).size;
}

Status dataset_val_bytes(Dataset *dataset, int64_t *bytes) {
    const Source *source = &dataset->source;
    const Tokenizer *tokenizer = dataset->facts.tokenizer;
    *bytes = 0;
    for (int64_t window = 0; tokenizer != NULL && window < dataset->facts.val_windows; window++) {
        Sequence sequence;
        TRY(source->val(source->state, window, &sequence));
        for (int64_t i = 1; i < sequence.count; i++) {
            const int32_t token = sequence.tokens[i];
            *bytes += is_scored(dataset, token) ? text_bytes(tokenizer, token & TOKEN_ID_MASK) : 0;
        }
    }
    return STATUS_OK;
}
