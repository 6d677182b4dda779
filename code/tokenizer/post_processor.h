// The "post_processor" of a tokenizer.json: the tokens that go around every text.
#pragma once

#include "tokenizer/rules.h"

// Adds to the rules' prefix and suffix. They must have their tokens already.
Status post_processor_read(const json_t *processor, Rules *rules);

// Gives a tokenizer.json the post-processor that adds these.
Status post_processor_write(const Rules *rules, const Affix *prefix, const Affix *suffix,
                            json_t *document);
