#include "tokenizer/encoder.h"

#include "tokenizer/rules.h"

// An encoder forgets all its words when it has this many, and never remembers longer ones.
enum { REMEMBERED_WORDS = 1 << 18, REMEMBERED_BYTES = 128 };

struct Encoder {
    const Rules *rules;
    Table words; // -> where its count, followed by its ids, lies in `remembered`
    TokenList remembered;
    BpeScratch scratch;
    TokenList *output;
};

Status tokenizer_encode(const Tokenizer *tokenizer, Text text, TokenList *tokens) {
    Encoder *encoder;
    TRY(encoder_create(tokenizer, &encoder));
    const Status status = encoder_encode(encoder, text, tokens);
    encoder_destroy(encoder);
    return status;
}

Status encoder_create(const Tokenizer *tokenizer, Encoder **encoder) {
    TRY(ALLOCATE(encoder, 1));
    (*encoder)->rules = tokenizer_rules(tokenizer);
    return STATUS_OK;
}

void encoder_destroy(Encoder *encoder) {
    if (encoder != NULL) {
        table_free(&encoder->words);
        free(encoder->remembered.ids);
        bpe_scratch_free(&encoder->scratch);
        free(encoder);
    }
}

int64_t encoder_skipped_bytes(const Encoder *encoder) {
    return encoder->scratch.skipped_bytes;
}

// A word of one token, as most are, is stored as the negative value -1 - id, which saves a look-up.
static Status remember(Encoder *encoder, Text word, const int32_t *ids, int32_t count) {
    if (encoder->words.count == REMEMBERED_WORDS) {
        table_free(&encoder->words);
        encoder->remembered.count = 0;
    }
    if (count == 1) {
        return table_set(&encoder->words, word, -1 - ids[0]);
    }
    const int64_t place = encoder->remembered.count;
    TRY(tokens_append(&encoder->remembered, &count, 1));
    TRY(tokens_append(&encoder->remembered, ids, count));
    return table_set(&encoder->words, word, place);
}

static Status take_token(void *context, int32_t id) {
    return tokens_append(((Encoder *)context)->output, &id, 1);
}

static Status take_word(void *context, Text word) {
    Encoder *encoder = context;
    TokenList *output = encoder->output;
    const TableEntry *known = table_find(&encoder->words, word);
    if (known != NULL && known->value < 0) {
        return take_token(encoder, (int32_t)(-1 - known->value));
    }
    if (known != NULL) {
        const int32_t *record = &encoder->remembered.ids[known->value];
        return tokens_append(output, record + 1, record[0]);
    }
    const int64_t start = output->count;
    const int64_t skipped = encoder->scratch.skipped_bytes;
    TRY(bpe_encode(&encoder->rules->bpe, &encoder->scratch, word, output));
    if (word.size > REMEMBERED_BYTES || encoder->scratch.skipped_bytes > skipped) {
        return STATUS_OK;
    }
    return remember(encoder, word, &output->ids[start], (int32_t)(output->count - start));
}

// Over characters a word may be a whole document, but its parts repeat as words do.
static Status take_parts(void *context, Text word) {
    const Characters *characters = ((Encoder *)context)->rules->bpe.characters;
    while (word.size > 0) {
        const size_t size = characters_first_part(characters, word);
        TRY(take_word(context, text_head(word, size)));
        word = text_slice(word, size, word.size);
    }
    return STATUS_OK;
}

Status encoder_encode(Encoder *encoder, Text text, TokenList *tokens) {
    return encoder_encode_part(encoder, text, false, tokens);
}

Status encoder_encode_part(Encoder *encoder, Text text, bool continues, TokenList *tokens) {
    if (encoder->rules->splitter != NULL) {
        encoder->output = tokens;
        const bool has_parts = encoder->rules->bpe.characters != NULL;
        const PieceSink sink = {encoder, has_parts ? take_parts : take_word, take_token};
        return splitter_split(encoder->rules->splitter, text, continues, &sink);
    }
    if (text.size > 0) {
        TRY(RESERVE(&tokens->ids, &tokens->capacity, tokens->count + (int64_t)text.size));
        tokens_unpack(text.bytes, (int64_t)text.size, 1, &tokens->ids[tokens->count]);
        tokens->count += (int64_t)text.size;
    }
    return STATUS_OK;
}
