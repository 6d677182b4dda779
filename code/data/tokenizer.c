#include "data/tokenizer.h"

#include "base/file.h"
#include "data/rules.h"

#include <strings.h>

// An encoder forgets all its words when it has this many, and never remembers longer ones.
enum { REMEMBERED_WORDS = 1 << 18, REMEMBERED_BYTES = 128 };

struct Tokenizer {
    char *name;
    Buffer json; // empty for bytes
    Rules rules; // for bytes, only the vocabulary's size and its lack of an end of text
    char every_byte[256];
};

struct Encoder {
    const Tokenizer *tokenizer;
    Table words; // -> where its count, followed by its ids, lies in `remembered`
    TokenList remembered;
    BpeScratch scratch;
    TokenList *output;
};

static Status fill(Tokenizer *tokenizer, Text json, const char *name) {
    TRY(text_format(&tokenizer->name, "%s", name));
    if (json.size > 0) {
        TRY(buffer_append(&tokenizer->json, text_without_byte_order_mark(json)));
        return rules_parse(buffer_text(&tokenizer->json), &tokenizer->rules);
    }
    tokenizer->rules = (Rules){.vocab = 256, .end_of_text = NO_TOKEN};
    for (int byte = 0; byte < 256; byte++) {
        tokenizer->every_byte[byte] = (char)byte;
    }
    return STATUS_OK;
}

Status tokenizer_parse(Text json, const char *name, Tokenizer **tokenizer) {
    TRY(ALLOCATE(tokenizer, 1));
    const Status status = fill(*tokenizer, json, name);
    if (status != STATUS_OK) {
        error_prefix("%s", name);
        tokenizer_destroy(*tokenizer);
        *tokenizer = NULL;
    }
    return status;
}

static Status open_file(const char *path, Tokenizer **tokenizer) {
    MappedFile file;
    TRY(file_map(path, &file));
    if (file.size == 0) {
        return BAD_INPUT("the tokenizer %s is empty", path);
    }
    const Status status = tokenizer_parse((Text){file.bytes, file.size}, path, tokenizer);
    file_unmap(&file);
    return status;
}

Status tokenizer_open(const char *name, Tokenizer **tokenizer) {
    *tokenizer = NULL;
    if (strcasecmp(name, "bytes") == 0) {
        return tokenizer_parse(text_of(""), "bytes", tokenizer);
    }
    if (!path_exists(name)) {
        return BAD_INPUT("there is no tokenizer %s; give bytes, a tokenizer.json or its folder",
                         name);
    }
    if (!path_is_folder(name)) {
        return open_file(name, tokenizer);
    }
    char *path;
    TRY(path_join(name, "tokenizer.json", &path));
    const Status status = open_file(path, tokenizer);
    free(path);
    return status;
}

void tokenizer_destroy(Tokenizer *tokenizer) {
    if (tokenizer != NULL) {
        rules_free(&tokenizer->rules);
        free(tokenizer->json.bytes);
        free(tokenizer->name);
        free(tokenizer);
    }
}

static bool is_bytes(const Tokenizer *tokenizer) {
    return tokenizer->json.size == 0;
}

const char *tokenizer_name(const Tokenizer *tokenizer) {
    return tokenizer->name;
}

int64_t tokenizer_vocab(const Tokenizer *tokenizer) {
    return tokenizer->rules.vocab;
}

int32_t tokenizer_end_of_text(const Tokenizer *tokenizer) {
    return tokenizer->rules.end_of_text;
}

uint64_t tokenizer_fingerprint(const Tokenizer *tokenizer) {
    const Rules *rules = &tokenizer->rules;
    return is_bytes(tokenizer)
               ? 0
               : bpe_fingerprint(&rules->bpe, splitter_fingerprint(rules->splitter));
}

Text tokenizer_json(const Tokenizer *tokenizer) {
    return buffer_text(&tokenizer->json);
}

const Splitter *tokenizer_splitter(const Tokenizer *tokenizer) {
    return tokenizer->rules.splitter;
}

Text tokenizer_token(const Tokenizer *tokenizer, int32_t id) {
    const Rules *rules = &tokenizer->rules;
    if (id < 0 || id >= rules->vocab) {
        return text_of("");
    }
    if (is_bytes(tokenizer)) {
        return (Text){&tokenizer->every_byte[id], 1};
    }
    return (Text){rules->token_bytes.bytes + rules->places[id].start, rules->places[id].size};
}

Status tokenizer_encode(const Tokenizer *tokenizer, Text text, TokenList *tokens) {
    Encoder *encoder;
    TRY(encoder_create(tokenizer, &encoder));
    const Status status = encoder_encode(encoder, text, tokens);
    encoder_destroy(encoder);
    return status;
}

Status encoder_create(const Tokenizer *tokenizer, Encoder **encoder) {
    TRY(ALLOCATE(encoder, 1));
    (*encoder)->tokenizer = tokenizer;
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
    TRY(bpe_encode(&encoder->tokenizer->rules.bpe, &encoder->scratch, word, output));
    if (word.size > REMEMBERED_BYTES || encoder->scratch.skipped_bytes > skipped) {
        return STATUS_OK;
    }
    return remember(encoder, word, &output->ids[start], (int32_t)(output->count - start));
}

Status encoder_encode(Encoder *encoder, Text text, TokenList *tokens) {
    if (!is_bytes(encoder->tokenizer)) {
        encoder->output = tokens;
        const PieceSink sink = {encoder, take_word, take_token};
        return splitter_split(encoder->tokenizer->rules.splitter, text, &sink);
    }
    if (text.size > 0) {
        TRY(RESERVE(&tokens->ids, &tokens->capacity, tokens->count + (int64_t)text.size));
        tokens_unpack(text.bytes, (int64_t)text.size, 1, &tokens->ids[tokens->count]);
        tokens->count += (int64_t)text.size;
    }
    return STATUS_OK;
}
