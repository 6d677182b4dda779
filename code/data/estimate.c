#include "data/estimate.h"

#include "base/memory.h"
#include "data/encoding.h"
#include "data/files/bin.h"
#include "data/text/chunks.h"
#include "data/tokenize.h"

enum { SAMPLE_BYTES = 8 << 20 }; // unpacked

// The start of the documents.
typedef struct {
    const Encoding *encoding;
    TokenList ids;                       // of the latest text
    int64_t tokens, bytes, stored_bytes; // read so far
    int64_t all_stored_bytes;
} Sample;

static Status count_text(Sample *sample, Text text) {
    sample->ids.count = 0;
    TRY(tokenizer_encode(sample->encoding->tokenizer, text, &sample->ids));
    sample->tokens += sample->ids.count;
    return STATUS_OK;
}

static Status count_line(void *context, json_t *line) {
    Sample *sample = context;
    Text text;
    TRY(row_text(line, &sample->encoding->fields, &text));
    return count_text(sample, text);
}

static Status count_chunks(Sample *sample, Chunker *chunker, Chunk *chunk) {
    while (sample->bytes < SAMPLE_BYTES) {
        TRY(chunker_next(chunker, chunk));
        const Text text = buffer_text(&chunk->text);
        if (text.size == 0) {
            break;
        }
        sample->bytes += (int64_t)text.size;
        if (chunk_has_rows(chunk)) {
            TRY(jsonl_read(text, chunk->origin, &(LineSink){sample, count_line}));
        } else {
            TRY(count_text(sample, text));
        }
    }
    return STATUS_OK;
}

static Status sample_documents(Sample *sample, const Input *input) {
    Chunker chunker = {.inputs = input, .input_count = 1, .fields = &sample->encoding->fields};
    Chunk chunk = {0};
    const Status status = count_chunks(sample, &chunker, &chunk);
    sample->stored_bytes += chunker_position(&chunker);
    sample->all_stored_bytes += input->size;
    free(chunk.text.bytes);
    chunker_free(&chunker);
    return status;
}

// Adds a token file's tokens to `tokens`, and anything else to the sample.
static Status count_input(const Input *input, Sample *sample, int64_t *tokens) {
    if (input->size < 0) {
        return BAD_INPUT("%s is a pipe, so its size is unknown; save it as a file, or use a config",
                         input->path);
    }
    if (input->kind == INPUT_DOCUMENTS) {
        return sample_documents(sample, input);
    }
    if (input->kind == INPUT_SHARD) {
        ShardHeader header;
        TRY(shard_read_header(input, &header));
        *tokens += header.tokens;
    } else {
        BinLayout layout;
        TRY(bin_layout(input, sample->encoding->token_bits, sample->encoding->vocab, &layout));
        *tokens += layout.tokens;
    }
    return STATUS_OK;
}

// The files, and how they become ids.
typedef struct {
    InputList train, val;
    Tokenizer *own_tokenizer;
    Encoding encoding;
} Survey;

static Status survey_open(const DataOptions *options, Survey *survey) {
    *survey = (Survey){.train.quiet = true, .val.quiet = true};
    TRY(data_find_inputs(options, &survey->train, &survey->val));
    return encoding_choose(options, &survey->train, &survey->val, &survey->encoding,
                           &survey->own_tokenizer);
}

static void survey_close(Survey *survey) {
    tokenizer_destroy(survey->own_tokenizer);
    inputs_free(&survey->train);
    inputs_free(&survey->val);
}

Status data_estimate(const DataOptions *options, int64_t *tokens) {
    *tokens = 0;
    Survey survey;
    Status status = survey_open(options, &survey);
    Sample sample = {.encoding = &survey.encoding};
    for (int64_t i = 0; i < survey.train.count && status == STATUS_OK; i++) {
        status = count_input(&survey.train.items[i], &sample, tokens);
    }
    if (sample.stored_bytes > 0) {
        const double scale = (double)sample.all_stored_bytes / (double)sample.stored_bytes;
        *tokens += (int64_t)((double)sample.tokens * scale);
    }
    free(sample.ids.ids);
    survey_close(&survey);
    return status;
}

static Status add_lengths(void *context, const int32_t *tokens, int64_t count) {
    ExampleLengths *lengths = context;
    for (int64_t i = 0; i < count; i++) {
        if ((tokens[i] & TOKEN_IS_FIRST) != 0) {
            TRY(RESERVE(&lengths->tokens, &lengths->capacity, lengths->count + 1));
            lengths->tokens[lengths->count++] = 0;
        }
        lengths->tokens[lengths->count - 1]++;
    }
    return STATUS_OK;
}

// Token files and pipes are left to dataset_open.
static Status measure(const InputList *inputs, const Encoding *encoding, const ChatLayout *layout,
                      ExampleLengths *lengths) {
    const Documents documents = encoding_documents(encoding, inputs->items,
                                                   inputs_rereadable(inputs->items, inputs->count));
    TokenizeTotals totals;
    return examples_tokenize(&documents, layout, &(TokenSink){lengths, add_lengths}, &totals);
}

static Status measure_all(const Survey *survey, const ChatOptions *chat, ExampleLengths *lengths) {
    const Encoding *encoding = &survey->encoding;
    const Documents train = encoding_documents(encoding, survey->train.items, survey->train.count);
    LineKind kind;
    TRY(documents_first_kind(&train, &kind));
    if (!is_example(kind)) {
        return STATUS_OK;
    }
    ChatLayout layout;
    Status status = chat_layout_open(encoding->tokenizer, kind, &encoding->fields, chat, &layout);
    if (status == STATUS_OK) {
        status = measure(&survey->train, encoding, &layout, lengths);
    }
    lengths->train_count = lengths->count;
    if (status == STATUS_OK) {
        status = measure(&survey->val, encoding, &layout, lengths);
    }
    chat_layout_close(&layout);
    return status;
}

Status data_measure_examples(const DataOptions *options, ExampleLengths *lengths) {
    Survey survey;
    Status status = survey_open(options, &survey);
    if (status == STATUS_OK) {
        status = measure_all(&survey, &options->chat, lengths);
    }
    survey_close(&survey);
    return status;
}
