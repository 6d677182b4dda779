#include "tokenizer/rules.h"

#include "base/json.h"
#include "base/size.h"
#include "tokenizer/alphabet.h"
#include "tokenizer/post_processor.h"

// A tokenizer.json does not say which token ends a text, so we go by name, the earliest first.
static const char *const END_OF_TEXT_NAMES[] = {
    "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOS>", "<|eos|>"};

void rules_free(Rules *rules) {
    splitter_destroy(rules->splitter);
    bpe_free(&rules->bpe);
    table_free(&rules->unspelt);
    json_decref(rules->added);
    free(rules->places);
    free(rules->token_bytes.bytes);
}

// These read an absent or ill-typed value as "", or as the fallback.
static Text string_text(const json_t *string) {
    return json_is_string(string) ? (Text){json_string_value(string), json_string_length(string)}
                                  : text_of("");
}

static const char *string_in(const json_t *object, const char *key) {
    return string_text(json_object_get(object, key)).bytes;
}

static bool flag_in(const json_t *object, const char *key, bool fallback) {
    const json_t *value = json_object_get(object, key);
    return json_is_boolean(value) ? json_is_true(value) : fallback;
}

static bool has_type(const json_t *object, const char *type) {
    return strcmp(string_in(object, "type"), type) == 0;
}

static Status unsupported(const char *part, const char *name) {
    return BAD_INPUT("%s \"%s\" is not supported; octet reads byte-level BPE tokenizers, such as "
                     "those of GPT-2, SmolLM2 and Llama 3",
                     part, name);
}

static Status check_normalizer(const json_t *normalizer) {
    if (has_type(normalizer, "Sequence")) {
        const json_t *parts = json_object_get(normalizer, "normalizers");
        for (size_t i = 0; i < json_array_size(parts); i++) {
            TRY(check_normalizer(json_array_get(parts, i)));
        }
    } else if (normalizer != NULL && !json_is_null(normalizer)) {
        return unsupported("the normalizer", string_in(normalizer, "type"));
    }
    return STATUS_OK;
}

static Status check_model(const json_t *model) {
    static const char *const options[] = {"byte_fallback", "dropout", "continuing_subword_prefix",
                                          "end_of_word_suffix"};
    if (json_object_get(model, "type") != NULL && !has_type(model, "BPE")) {
        return unsupported("the model", string_in(model, "type"));
    }
    for (int64_t i = 0; i < COUNT_OF(options); i++) {
        const json_t *value = json_object_get(model, options[i]);
        if (json_is_true(value) || json_number_value(value) != 0 || string_text(value).size > 0) {
            return unsupported("the model's option", options[i]);
        }
    }
    if (!json_is_object(json_object_get(model, "vocab")) ||
        !json_is_array(json_object_get(model, "merges"))) {
        return BAD_INPUT("it is not a BPE tokenizer.json: model.vocab or model.merges is missing");
    }
    return STATUS_OK;
}

static Status read_split(const json_t *step, Splitter *splitter) {
    const json_t *regex = json_object_get(json_object_get(step, "pattern"), "Regex");
    if (strcmp(string_in(step, "behavior"), "Isolated") != 0) {
        return unsupported("the Split behavior", string_in(step, "behavior"));
    }
    if (flag_in(step, "invert", false) || !json_is_string(regex)) {
        return unsupported("the Split option", json_is_string(regex) ? "invert" : "String");
    }
    return splitter_add_pattern(splitter, json_string_value(regex));
}

static Status read_pre_tokenizer(const json_t *step, Splitter *splitter, bool *byte_level) {
    if (has_type(step, "Sequence")) {
        const json_t *steps = json_object_get(step, "pretokenizers");
        for (size_t i = 0; i < json_array_size(steps); i++) {
            TRY(read_pre_tokenizer(json_array_get(steps, i), splitter, byte_level));
        }
        return STATUS_OK;
    }
    if (*byte_level) {
        return unsupported("after ByteLevel, the pre-tokenizer", string_in(step, "type"));
    }
    if (has_type(step, "Split")) {
        return read_split(step, splitter);
    }
    if (has_type(step, "Digits")) {
        const bool individual = flag_in(step, "individual_digits", false);
        return splitter_add_pattern(splitter, individual ? DIGIT_PATTERN : NUMBER_PATTERN);
    }
    if (!has_type(step, "ByteLevel")) {
        return json_is_object(step) ? unsupported("the pre-tokenizer", string_in(step, "type"))
                                    : STATUS_OK;
    }
    *byte_level = true;
    if (flag_in(step, "add_prefix_space", true)) {
        TRY(splitter_add_prefix_space(splitter));
    }
    return flag_in(step, "use_regex", true) ? splitter_add_pattern(splitter, GPT2_PATTERN)
                                            : STATUS_OK;
}

static Status read_id(const json_t *value, const char *token, int32_t *id) {
    const json_int_t number = json_is_integer(value) ? json_integer_value(value) : -1;
    if (number < 0 || number >= MAX_VOCAB) {
        return BAD_INPUT("the id of the token \"%s\" is not from 0 to %d", token, MAX_VOCAB - 1);
    }
    *id = (int32_t)number;
    return STATUS_OK;
}

static Status set_token_bytes(Rules *rules, int32_t id, Text bytes) {
    TRY(RESERVE(&rules->places, &rules->capacity, id + 1));
    while (rules->vocab <= id) {
        rules->places[rules->vocab++] = (TokenPlace){0};
    }
    rules->places[id] = (TokenPlace){rules->token_bytes.size, bytes.size};
    return buffer_append(&rules->token_bytes, bytes);
}

static Status read_token(Rules *rules, const char *spelling, const json_t *value, Buffer *bytes) {
    int32_t id;
    TRY(read_id(value, spelling, &id));
    if (id < rules->vocab && rules->places[id].size > 0) {
        return BAD_INPUT("two tokens have the id %d", id);
    }
    bytes->size = 0;
    TRY(buffer_reserve(bytes, strlen(spelling)));
    if (!alphabet_read(text_of(spelling), bytes->bytes, &bytes->size)) {
        TRY(table_set(&rules->unspelt, text_of(spelling), id));
        return set_token_bytes(rules, id, text_of(spelling));
    }
    if (bytes->size == 1) {
        rules->bpe.byte_ids[(uint8_t)bytes->bytes[0]] = id;
    }
    TRY(table_set(&rules->bpe.tokens, buffer_text(bytes), id));
    return set_token_bytes(rules, id, buffer_text(bytes));
}

static Status read_vocab(Rules *rules, const json_t *model, Buffer *scratch) {
    for (int byte = 0; byte < 256; byte++) {
        rules->bpe.byte_ids[byte] = NO_TOKEN;
    }
    const char *spelling;
    const json_t *id;
    json_object_foreach(json_object_get(model, "vocab"), spelling, id) {
        TRY(read_token(rules, spelling, id, scratch));
    }
    for (int byte = 0; byte < 256; byte++) {
        if (rules->bpe.byte_ids[byte] == NO_TOKEN && string_in(model, "unk_token")[0] != '\0') {
            return unsupported("for bytes without a token, the model's option", "unk_token");
        }
    }
    rules->bpe.whole_words = flag_in(model, "ignore_merges", false);
    return rules->vocab > 0 ? STATUS_OK : BAD_INPUT("model.vocab is empty");
}

static Status merged_token(const json_t *vocab, Text spelling, int32_t *id) {
    const json_t *value = json_object_getn(vocab, spelling.bytes, spelling.size);
    *id = (int32_t)json_integer_value(value);
    return value != NULL ? STATUS_OK
                         : BAD_INPUT("a merge needs the token \"%.*s\", which model.vocab lacks",
                                     (int)spelling.size, spelling.bytes);
}

// A merge is ["left", "right"], or in older files "left right".
static Status read_merge(Rules *rules, const json_t *vocab, const json_t *merge, Buffer *joined) {
    Text left = string_text(json_array_get(merge, 0));
    Text right = string_text(json_array_get(merge, 1));
    const Text both = string_text(merge);
    const char *space = strchr(both.bytes, ' ');
    if (space != NULL) {
        left = text_slice(both, 0, (size_t)(space - both.bytes));
        right = text_slice(both, left.size + 1, both.size);
    }
    if (left.size == 0 || right.size == 0) {
        return BAD_INPUT("merge %lld is not a pair of tokens",
                         (long long)rules->bpe.merged.count + 1);
    }
    joined->size = 0;
    TRY(buffer_append(joined, left));
    TRY(buffer_append(joined, right));
    TokenPair pair;
    int32_t merged;
    TRY(merged_token(vocab, left, &pair.left));
    TRY(merged_token(vocab, right, &pair.right));
    TRY(merged_token(vocab, buffer_text(joined), &merged));
    return bpe_add_merge(&rules->bpe, pair, merged);
}

// Hugging Face ignores the id in the file: a token has its id in the model, or the next free one.
static Status read_added_token(Rules *rules, const json_t *vocab, const json_t *entry) {
    const Text content = string_text(json_object_get(entry, "content"));
    if (content.size == 0) {
        return BAD_INPUT("an added token has no content");
    }
    if (flag_in(entry, "single_word", false)) {
        return unsupported("the added tokens' option", "single_word");
    }
    AddedToken token = {.strips_left = flag_in(entry, "lstrip", false),
                        .strips_right = flag_in(entry, "rstrip", false)};
    TRY(read_id(json_object_get(entry, "id"), content.bytes, &token.id));
    const json_t *known = json_object_get(vocab, content.bytes);
    const long long expected = known != NULL ? json_integer_value(known) : rules->vocab;
    if (token.id != expected) {
        return BAD_INPUT("the added token \"%s\" has the id %d, where its place gives it %lld",
                         content.bytes, token.id, expected);
    }
    // A special token may be an ordinary one under its spelling, such as Ċ for a newline.
    const bool special = flag_in(entry, "special", false);
    if (known == NULL || !special) {
        TRY(set_token_bytes(rules, token.id, content));
    }
    if (special && rules->splits_special_tokens) {
        return STATUS_OK;
    }
    return splitter_add_token(rules->splitter, content, token, flag_in(entry, "normalized", false));
}

static int32_t find_end_of_text(const Rules *rules) {
    int32_t id = NO_TOKEN;
    for (int64_t i = 0; i < COUNT_OF(END_OF_TEXT_NAMES) && id == NO_TOKEN; i++) {
        id = splitter_added_token(rules->splitter, text_of(END_OF_TEXT_NAMES[i]));
    }
    return id;
}

static Status read_root(const json_t *root, Rules *rules, Buffer *scratch) {
    const json_t *model = json_object_get(root, "model");
    TRY(check_model(model));
    TRY(check_normalizer(json_object_get(root, "normalizer")));
    TRY(splitter_create(&rules->splitter));
    bool byte_level = false;
    TRY(read_pre_tokenizer(json_object_get(root, "pre_tokenizer"), rules->splitter, &byte_level));
    if (!byte_level) {
        return unsupported("BPE without the pre-tokenizer", "ByteLevel");
    }
    TRY(read_vocab(rules, model, scratch));
    const json_t *vocab = json_object_get(model, "vocab");
    const json_t *merges = json_object_get(model, "merges");
    for (size_t i = 0; i < json_array_size(merges); i++) {
        TRY(read_merge(rules, vocab, json_array_get(merges, i), scratch));
    }
    const json_t *added = rules->added = json_incref(json_object_get(root, "added_tokens"));
    for (size_t i = 0; i < json_array_size(added); i++) {
        TRY(read_added_token(rules, vocab, json_array_get(added, i)));
    }
    rules->end_of_text = find_end_of_text(rules);
    return post_processor_read(json_object_get(root, "post_processor"), rules);
}

Status rules_parse(Text json, Rules *rules) {
    json_t *root;
    TRY(json_parse(json.bytes, json.size, 0, JSON_MOST_DATA_VALUES, "it", &root));
    Buffer scratch = {0};
    const Status status = read_root(root, rules, &scratch);
    free(scratch.bytes);
    json_decref(root);
    return status;
}

Status rules_of_bytes(Rules *rules) {
    rules->end_of_text = NO_TOKEN;
    for (int32_t byte = 0; byte < 256; byte++) {
        TRY(set_token_bytes(rules, byte, (Text){&(char){(char)byte}, 1}));
    }
    return STATUS_OK;
}

Text rules_token(const Rules *rules, int32_t id) {
    if (id < 0 || id >= rules->vocab) {
        return text_of("");
    }
    return (Text){rules->token_bytes.bytes + rules->places[id].start, rules->places[id].size};
}

int32_t rules_find_token(const Rules *rules, Text bytes) {
    for (int32_t id = (int32_t)rules->vocab - 1; id >= 0 && bytes.size > 0; id--) {
        if (text_equal(rules_token(rules, id), bytes)) {
            return id;
        }
    }
    return NO_TOKEN;
}

// The entry of "added_tokens" that has this content or this id; or NULL.
static const json_t *find_added(const Rules *rules, Text content, int32_t id) {
    for (size_t i = 0; i < json_array_size(rules->added); i++) {
        const json_t *entry = json_array_get(rules->added, i);
        if (text_equal(string_text(json_object_get(entry, "content")), content) ||
            json_integer_value(json_object_get(entry, "id")) == id) {
            return entry;
        }
    }
    return NULL;
}

int32_t rules_vocabulary_token(const Rules *rules, Text name) {
    char bytes[1024];
    Text token = {bytes, 0};
    const bool is_spelt = name.size <= sizeof bytes && alphabet_read(name, bytes, &token.size);
    if (rules->splitter == NULL) {
        return is_spelt ? rules_find_token(rules, token) : NO_TOKEN;
    }
    const TableEntry *entry =
        is_spelt ? table_find(&rules->bpe.tokens, token) : table_find(&rules->unspelt, name);
    return entry != NULL ? (int32_t)entry->value : NO_TOKEN;
}

int32_t rules_named_token(const Rules *rules, Text name) {
    const json_t *added = find_added(rules, name, NO_TOKEN);
    if (added != NULL) {
        return (int32_t)json_integer_value(json_object_get(added, "id"));
    }
    const int32_t spelt = rules_vocabulary_token(rules, name);
    return spelt != NO_TOKEN ? spelt : rules_find_token(rules, name);
}

json_t *rules_token_name(const Rules *rules, int32_t id) {
    const json_t *added = find_added(rules, text_of(""), id);
    if (added != NULL) {
        return json_incref(json_object_get(added, "content"));
    }
    const Text token = rules_token(rules, id);
    if (token.size == 0 || table_find(&rules->unspelt, token) != NULL) {
        return json_of_bytes(token.bytes, token.size);
    }
    Buffer spelling = {0};
    json_t *name = alphabet_spell(token, &spelling) == STATUS_OK
                       ? json_stringn(spelling.bytes, spelling.size)
                       : NULL;
    free(spelling.bytes);
    return name;
}
