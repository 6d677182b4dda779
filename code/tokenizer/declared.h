// The tokens that the files beside a tokenizer.json declare, merged as transformers 5 merges them.
#pragma once

#include "tokenizer/rules.h"

// Each is an object, empty if its file is absent.
typedef struct Declarations {
    json_t *config;         // tokenizer_config.json
    json_t *special_tokens; // special_tokens_map.json
    json_t *added_tokens;   // added_tokens.json
} Declarations;

// Leaves in `config` all that usage_read needs. `added` becomes the "added_tokens" that the
// tokenizer.json of `rules` should have; a new token is left out if its id would be `most_vocab` or
// more.
Status declared_merge(const Declarations *files, const Rules *rules, int64_t most_vocab,
                      json_t *added);
