#include "tokenizer/declared.h"

#include "base/json.h"
#include "base/memory.h"
#include "base/size.h"
#include "tokenizer/usage.h"

#define EXTRA_TOKENS_OF_V5 "extra_special_tokens"

// New tokens get their ids in this order.
static const char *const USUAL_KEYS[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                         "pad_token", "cls_token", "mask_token"};

typedef struct {
    int64_t id, rank; // as declared, and in the order of reading
    json_t *token;    // owned
} Numbered;

typedef struct {
    const Rules *rules;
    json_t *added;
    json_t *places; // a token's text -> its index in `added`
    json_t *extras; // the special tokens that have no name
    int64_t next_id, most_vocab;
    Numbered *numbered;
    int64_t numbered_count, numbered_capacity;
} Merge;

// transformers reads the two older files only if the config does not list the added tokens itself.
static json_t *listed_tokens(const Declarations *files) {
    return json_object_get(files->config, "added_tokens_decoder");
}

// In version 5 the extra tokens are a list, or an object that names them.
static Status merge_names(const Declarations *files, json_t *all_extras) {
    json_t *config = files->config;
    json_t *own = json_object_get(config, EXTRA_TOKENS_OF_V5);
    const bool has_own = json_array_size(own) > 0 || json_object_size(own) > 0;
    json_t *extras = has_own ? own : json_object_get(config, EXTRA_SPECIAL_TOKENS);
    json_t *mapped = listed_tokens(files) == NULL ? files->special_tokens : NULL;
    const json_t *parts[] = {extras, json_object_get(mapped, EXTRA_TOKENS_OF_V5),
                             extras == NULL ? json_object_get(mapped, EXTRA_SPECIAL_TOKENS) : NULL};
    for (int64_t part = 0; part < COUNT_OF(parts); part++) {
        for (size_t i = 0; i < json_array_size(parts[part]); i++) {
            TRY(json_append(all_extras, json_incref(json_array_get(parts[part], i))));
        }
    }
    json_incref(extras); // one of its keys could replace it
    const Status status = json_put_all(config, extras);
    json_decref(extras);
    TRY(status);
    TRY(json_put_all(config, mapped));
    return json_put(config, EXTRA_SPECIAL_TOKENS, json_incref(all_extras));
}

static json_t *describe(json_t *token, int64_t id, bool special) {
    const json_t *normalized = json_object_get(token, "normalized");
    return json_pack("{s:I, s:O, s:b, s:b, s:b, s:b, s:b}", "id", (json_int_t)id, "content",
                     token_content(token), "single_word", json_flag_at(token, "single_word"),
                     "lstrip", json_flag_at(token, "lstrip"), "rstrip",
                     json_flag_at(token, "rstrip"), "normalized",
                     normalized != NULL ? json_is_true(normalized) : !special, "special", special);
}

static Status append(Merge *merge, json_t *entry) {
    TRY(json_append(merge->added, entry));
    return json_put(merge->places, json_text_at(entry, "content"),
                    json_integer((json_int_t)json_array_size(merge->added) - 1));
}

// A token has its id in the vocabulary, or the next free one, whatever id it was declared with.
static Status add(Merge *merge, json_t *token, bool special, bool replaces) {
    const char *content = json_string_value(token_content(token));
    const json_t *place = content != NULL ? json_object_get(merge->places, content) : NULL;
    if (content == NULL || (place != NULL && !replaces)) {
        return STATUS_OK;
    }
    if (place != NULL) {
        const size_t index = (size_t)json_integer_value(place);
        const json_t *id = json_object_get(json_array_get(merge->added, index), "id");
        json_t *entry = describe(token, json_integer_value(id), special);
        return json_made(json_array_set_new(merge->added, index, entry) == 0 ? entry : NULL);
    }
    int64_t id = rules_vocabulary_token(merge->rules, text_of(content));
    if (id == NO_TOKEN && merge->next_id >= merge->most_vocab) {
        return STATUS_OK;
    }
    id = id != NO_TOKEN ? id : merge->next_id++;
    return append(merge, describe(token, id, special));
}

// Takes over `token`.
static Status note(Merge *merge, int64_t id, json_t *token) {
    TRY(json_made(token));
    const int64_t rank = merge->numbered_count;
    const Status status = RESERVE(&merge->numbered, &merge->numbered_capacity, rank + 1);
    if (status == STATUS_OK) {
        merge->numbered[merge->numbered_count++] = (Numbered){id, rank, token};
    } else {
        json_decref(token);
    }
    return status;
}

static bool has_content(json_t *token, const char *content) {
    return token_content(token) != NULL &&
           strcmp(json_string_value(token_content(token)), content) == 0;
}

static bool is_special(json_t *config, const char *content) {
    const json_t *extras = json_object_get(config, EXTRA_SPECIAL_TOKENS);
    bool found = false;
    for (int64_t i = 0; i < COUNT_OF(USUAL_KEYS); i++) {
        found |= has_content(json_object_get(config, USUAL_KEYS[i]), content);
    }
    for (size_t i = 0; i < json_array_size(extras) && !found; i++) {
        found = has_content(json_array_get(extras, i), content);
    }
    return found;
}

static Status note_numbered(Merge *merge, const Declarations *files) {
    const char *key;
    json_t *value;
    json_object_foreach(listed_tokens(files), key, value) {
        TRY(note(merge, strtoll(key, NULL, 10), json_incref(value)));
    }
    json_t *older = listed_tokens(files) == NULL ? files->added_tokens : NULL;
    json_object_foreach(older, key, value) {
        if (json_object_get(merge->places, key) == NULL) {
            const bool special = is_special(files->config, key);
            TRY(note(merge, json_integer_value(value),
                     json_pack("{s:s, s:b}", "content", key, "special", special)));
        }
    }
    return STATUS_OK;
}

static int by_id(const void *first, const void *second) {
    const Numbered *a = first;
    const Numbered *b = second;
    return a->id != b->id ? (a->id > b->id) - (a->id < b->id) : (int)(a->rank - b->rank);
}

static Status add_numbered(Merge *merge) {
    if (merge->numbered_count > 0) {
        qsort(merge->numbered, (size_t)merge->numbered_count, sizeof *merge->numbered, by_id);
    }
    for (int64_t i = 0; i < merge->numbered_count; i++) {
        json_t *token = merge->numbered[i].token;
        TRY(add(merge, token, json_flag_at(token, "special"), true));
    }
    return STATUS_OK;
}

// Of the extra tokens, the config then keeps only the texts.
static Status add_special(Merge *merge, json_t *config) {
    for (int64_t i = 0; i < COUNT_OF(USUAL_KEYS); i++) {
        TRY(add(merge, json_object_get(config, USUAL_KEYS[i]), true, false));
    }
    const char *key;
    json_t *value;
    json_object_foreach(config, key, value) {
        TRY(is_token_key(key) ? add(merge, value, true, false) : STATUS_OK);
    }
    json_t *extras = merge->extras;
    for (size_t i = 0; i < json_array_size(extras); i++) {
        json_t *token = json_array_get(extras, i);
        if (token_content(token) == NULL) {
            return BAD_INPUT("entry %zu of " EXTRA_SPECIAL_TOKENS " is not a token", i + 1);
        }
        TRY(add(merge, token, true, false));
        json_array_set(extras, i, token_content(token));
    }
    if (json_array_size(extras) == 0) {
        json_object_del(config, EXTRA_SPECIAL_TOKENS);
    }
    return STATUS_OK;
}

static Status merge_all(Merge *merge, const Declarations *files) {
    TRY(merge_names(files, merge->extras));
    json_object_del(files->config, "add_bos_token"); // the post-processor alone decides
    for (size_t i = 0; i < json_array_size(merge->rules->added); i++) {
        TRY(append(merge, json_incref(json_array_get(merge->rules->added, i))));
    }
    TRY(note_numbered(merge, files));
    TRY(add_numbered(merge));
    return add_special(merge, files->config);
}

Status declared_merge(const Declarations *files, const Rules *rules, int64_t most_vocab,
                      json_t *added) {
    Merge merge = {.rules = rules,
                   .added = added,
                   .places = json_object(),
                   .extras = json_array(),
                   .next_id = rules->vocab,
                   .most_vocab = most_vocab};
    const Status status = merge_all(&merge, files);
    for (int64_t i = 0; i < merge.numbered_count; i++) {
        json_decref(merge.numbered[i].token);
    }
    free(merge.numbered);
    json_decref(merge.places);
    json_decref(merge.extras);
    return status;
}
