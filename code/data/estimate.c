#include "data/estimate.h"

#include "base/memory.h"
#include "data/bin.h"
#include "data/chunks.h"
#include "data/encoding.h"

enum { SAMPLE_BYTES = 8 << 20 }; // unpacked

// The start of the documents.
typedef struct {
    const Encoding *encoding;
    bool is_examples;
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
        if (chunk->is_jsonl && !sample->is_examples) {
            TRY(jsonl_read(text, chunk->name, chunk->first_line, &(LineSink){sample, count_line}));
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

static Status count_inputs(const InputList *inputs, const Encoding *encoding,
                           DataEstimate *estimate) {
    const Documents documents = encoding_documents(encoding, inputs->items, inputs->count);
    LineKind kind;
    TRY(documents_first_kind(&documents, &kind));
    *estimate = (DataEstimate){.is_examples = is_example(kind)};
    Sample sample = {.encoding = encoding, .is_examples = estimate->is_examples};
    Status status = STATUS_OK;
    for (int64_t i = 0; i < inputs->count && status == STATUS_OK; i++) {
        status = count_input(&inputs->items[i], &sample, &estimate->tokens);
    }
    if (sample.stored_bytes > 0) {
        const double scale = (double)sample.all_stored_bytes / (double)sample.stored_bytes;
        estimate->tokens += (int64_t)((double)sample.tokens * scale);
    }
    free(sample.ids.ids);
    return status;
}

Status data_estimate(const DataOptions *options, DataEstimate *estimate) {
    InputList inputs = {0};
    Tokenizer *own_tokenizer = NULL;
    Encoding encoding;
    Status status = inputs_find(options->train, false, &inputs);
    if (status == STATUS_OK) {
        status = encoding_choose(options, &inputs, &(InputList){0}, &encoding, &own_tokenizer);
    }
    if (status == STATUS_OK) {
        status = count_inputs(&inputs, &encoding, estimate);
    }
    tokenizer_destroy(own_tokenizer);
    inputs_free(&inputs);
    return status;
}
