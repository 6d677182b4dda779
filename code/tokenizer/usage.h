// How a model uses its tokenizer: what Hugging Face keeps in tokenizer_config.json and
// generation_config.json. Checkpoints and shards store it all as one tokenizer_config.json.
#pragma once

#include "tokenizer/tokens.h"

#include <jansson.h>

#define TOKENIZER_CONFIG "tokenizer_config.json"
#define SPLITS_SPECIAL_TOKENS "split_special_tokens" // a key: their names are ordinary text
#define EXTRA_SPECIAL_TOKENS "additional_special_tokens"

// The objects may be NULL, and are never changed.
typedef struct {
    int32_t start, end, pad;   // bos_token, eos_token and pad_token; or NO_TOKEN
    bool adds_start;           // texts begin with `prefix`
    Affix prefix, suffix;      // what transformers' tokenizer(text) puts around a text
    const char *chat_template; // Jinja, the default one; or NULL
    json_t *named_templates;   // the other ones, such as "tool_use": name -> Jinja
    json_t *special_tokens;    // as a template's variables: "bos_token" -> its text, and so on
    json_t *extra_tokens;      // an array of the texts of the special tokens that have no such name
    json_t *generation;        // as in generation_config.json: end tokens and sampling defaults
} TokenizerUsage;

struct Rules;

// Start from {0}.
typedef struct {
    TokenizerUsage usage;
    json_t *config; // what `usage` points into
    char *json;     // all of `usage`; NULL if it follows from the tokenizer.json alone
} UsageRecord;

// `config` may be NULL. Free the record even if this fails.
Status usage_read(const struct Rules *rules, json_t *config, UsageRecord *record);
void usage_free(UsageRecord *record);

// Puts the keys of a tokenizer_config.json that say this, but for `generation`. The ids overrule
// `special_tokens`, and `adds_start` overrules `prefix`.
Status usage_write(const struct Rules *rules, const TokenizerUsage *usage, json_t *config);

// The same with `generation`, for usage_read.
Status usage_store(const struct Rules *rules, const TokenizerUsage *usage, json_t *config);

// Adds `end`, and the end tokens of `generation`.
void usage_add_ends(const TokenizerUsage *usage, EndTokens *ends);

// A config gives a token as a string, or as an object that has one as its content. NULL otherwise.
json_t *token_content(json_t *token);

// Whether a key of a config can name a special token, as "pad_token" and "image_token" do.
bool is_token_key(const char *key);
