#include "tokenizer/encoder.h"

#include "tokenizer/rules.h"
#include "tokenizer/word_cache.h"

enum { PARTS_AHEAD = 16 };

struct Encoder {
    const Rules *rules;
    WordCache words;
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
        word_cache_free(&encoder->words);
        bpe_scratch_free(&encoder->scratch);
        free(encoder);
    }
}

int64_t encoder_skipped_bytes(const Encoder *encoder) {
    return encoder->scratch.skipped_bytes;
}

static Status take_token(void *context, int32_t id) {
    return tokens_append(((Encoder *)context)->output, &id, 1);
}

static Status encode_word(Encoder *encoder, HashedWord word) {
    TokenList *output = encoder->output;
    const int32_t *known = word_cache_find(&encoder->words, word);
    if (known != NULL) {
        return tokens_append(output, known + 1, known[0]);
    }
    const int64_t start = output->count;
    const int64_t skipped = encoder->scratch.skipped_bytes;
    TRY(bpe_encode(&encoder->rules->bpe, &encoder->scratch, word.text, output));
    return encoder->scratch.skipped_bytes > skipped
               ? STATUS_OK
               : word_cache_add(&encoder->words, word, &output->ids[start],
                                (int32_t)(output->count - start));
}

static Status take_word(void *context, Text word) {
    Encoder *encoder = context;
    return encode_word(encoder, word_cache_hash(&encoder->words, word));
}

// Over characters a word may be a whole document, but its parts repeat as words do. Several are
// hashed before the first is looked up, so that their slots are fetched together.
static Status take_parts(void *context, Text word) {
    Encoder *encoder = context;
    while (word.size > 0) {
        HashedWord parts[PARTS_AHEAD];
        int count = 0;
        for (; count < PARTS_AHEAD && word.size > 0; count++) {
            const size_t size = characters_first_part(encoder->rules->bpe.characters, word);
            parts[count] = word_cache_hash(&encoder->words, text_head(word, size));
            word = text_slice(word, size, word.size);
        }
        for (int i = 0; i < count; i++) {
            word_cache_fetch(&encoder->words, parts[i]);
        }
        for (int i = 0; i < count; i++) {
            TRY(encode_word(encoder, parts[i]));
        }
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
