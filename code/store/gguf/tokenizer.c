// A tokenizer in the terms of llama.cpp.
#include "store/gguf/header.h"

#include "base/json.h"
#include "base/memory.h"
#include "store/export_parts.h"
#include "tokenizer/rules.h"

#include <inttypes.h>
#include <stdio.h>

// llama.cpp's numbers for the kinds of token.
enum { TOKEN_NORMAL = 1, TOKEN_CONTROL = 3, TOKEN_USER_DEFINED = 4, TOKEN_UNUSED = 5 };

typedef struct {
    const char *spelling; // NULL for an id that only pads the model's vocabulary
    uint32_t kind;
} Token;

// llama.cpp reads no patterns, only their names, and ties `ignore_merges` to the name. Without
// merges, as for bytes, any pattern gives the same ids.
static const char *split_name(const Tokenizer *tokenizer) {
    static const char *const names[SPLIT_OTHER + 1][2] = {
        [SPLIT_GPT2] = {"gpt-2", NULL},
        [SPLIT_SMOLLM2] = {"smollm", NULL},
        [SPLIT_LLAMA3] = {"dbrx", "llama-bpe"},
    };
    const Rules *rules = tokenizer_rules(tokenizer);
    const bool only_bytes =
        rules->splitter == NULL || (rules->bpe.merged.count == 0 &&
                                    splitter_has_patterns(rules->splitter, (const char *[]){NULL}));
    const bool whole_words = rules->bpe.whole_words;
    return names[only_bytes ? SPLIT_SMOLLM2 : tokenizer_split_style(tokenizer)][whole_words];
}

static Status check_added_tokens(const json_t *added) {
    for (size_t i = 0; i < json_array_size(added); i++) {
        const json_t *entry = json_array_get(added, i);
        if (json_is_true(json_object_get(entry, "lstrip")) ||
            json_is_true(json_object_get(entry, "rstrip"))) {
            return BAD_INPUT("the token %s takes in the spaces beside it (lstrip or rstrip), which "
                             "a GGUF file cannot say; use --format hf",
                             json_text_at(entry, "content"));
        }
    }
    return STATUS_OK;
}

static Status check_affixes(const TokenizerUsage *usage) {
    const Affix *suffix = &usage->suffix;
    if (usage->prefix.count > 1 || suffix->count > 1 ||
        (suffix->count == 1 && suffix->ids[0] != usage->end)) {
        return BAD_INPUT("the tokenizer puts more around each text than a start token and its end "
                         "token, which a GGUF file cannot say; use --format hf");
    }
    return STATUS_OK;
}

Status gguf_check_tokenizer(const Tokenizer *tokenizer) {
    if (split_name(tokenizer) == NULL) {
        return BAD_INPUT("llama.cpp would split text otherwise than this tokenizer does; a GGUF "
                         "export needs the pre-tokenizer of GPT-2, SmolLM2 or Llama 3, so use "
                         "--format hf");
    }
    TRY(check_affixes(tokenizer_usage(tokenizer)));
    return check_added_tokens(tokenizer_rules(tokenizer)->added);
}

// Every id is within the tokenizer's vocabulary, or it would not have opened.
static void list_tokens(const json_t *document, const Rules *rules, Token *tokens) {
    const char *spelling;
    const json_t *id;
    json_object_foreach(json_object_get(json_object_get(document, "model"), "vocab"), spelling,
                        id) {
        tokens[json_integer_value(id)] = (Token){spelling, TOKEN_NORMAL};
    }
    const json_t *added = json_object_get(document, "added_tokens");
    for (size_t i = 0; i < json_array_size(added); i++) {
        const json_t *entry = json_array_get(added, i);
        const bool special = json_flag_at(entry, "special");
        Token *token = &tokens[json_integer_value(json_object_get(entry, "id"))];
        if (!(special && rules->splits_special_tokens && token->spelling != NULL)) {
            *token = (Token){json_text_at(entry, "content"),
                             special ? TOKEN_CONTROL : TOKEN_USER_DEFINED};
        }
    }
}

static Status set_tokens(GgufHeader *header, const json_t *document, const ExportedModel *model) {
    const int64_t vocab = model->config.shape.vocab;
    Token *tokens;
    TRY(ALLOCATE(&tokens, vocab));
    list_tokens(document, tokenizer_rules(model->tokenizer), tokens);
    gguf_start_array(header, "tokenizer.ggml.tokens", GGUF_STRING, vocab);
    for (int64_t id = 0; id < vocab; id++) {
        char filler[32];
        snprintf(filler, sizeof filler, "[PAD%" PRId64 "]", id);
        gguf_put_string(header, text_of(tokens[id].spelling ? tokens[id].spelling : filler));
    }
    gguf_start_array(header, "tokenizer.ggml.token_type", GGUF_INT32, vocab);
    for (int64_t id = 0; id < vocab; id++) {
        gguf_put_u32(header, tokens[id].spelling ? tokens[id].kind : TOKEN_UNUSED);
    }
    free(tokens);
    return STATUS_OK;
}

// Each is "left right", which tokenizer.json may also give as a pair.
static void set_merges(GgufHeader *header, const json_t *merges) {
    gguf_start_array(header, "tokenizer.ggml.merges", GGUF_STRING,
                     (int64_t)json_array_size(merges));
    for (size_t i = 0; i < json_array_size(merges); i++) {
        const json_t *merge = json_array_get(merges, i);
        if (json_is_string(merge)) {
            gguf_put_string(header, text_of(json_string_value(merge)));
            continue;
        }
        const Text left = text_of(json_string_value(json_array_get(merge, 0)));
        const Text right = text_of(json_string_value(json_array_get(merge, 1)));
        gguf_put_u64(header, left.size + 1 + right.size);
        gguf_put_bytes(header, left.bytes, left.size);
        gguf_put_bytes(header, " ", 1);
        gguf_put_bytes(header, right.bytes, right.size);
    }
}

Status gguf_set_tokenizer(GgufHeader *header, const ExportedModel *model) {
    gguf_set_text(header, "tokenizer.ggml.model", "gpt2"); // which means byte-level BPE
    gguf_set_text(header, "tokenizer.ggml.pre", split_name(model->tokenizer));
    gguf_set_usage(header, model);
    json_t *document;
    TRY(hf_tokenizer_document(model->tokenizer, &document));
    set_merges(header, json_object_get(json_object_get(document, "model"), "merges"));
    const Status status = set_tokens(header, document, model);
    json_decref(document);
    return status;
}
