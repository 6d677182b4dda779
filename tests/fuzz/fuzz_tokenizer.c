// The input is a tokenizer.json, a tokenizer_config.json, and a text for them to encode.

#include "data/chat.h"
#include "fuzz/fuzz.h"

#include <stdlib.h>

static void use(const Tokenizer *tokenizer, Text text) {
    TokenList tokens = {0};
    accepted(tokenizer_encode(tokenizer, text, &tokens));
    accepted(chat_prompt(tokenizer, text, &tokens));
    for (int64_t i = 0; i < tokens.count; i++) {
        REQUIRE(tokens.ids[i] >= 0 && tokens.ids[i] < tokenizer_vocab(tokenizer));
    }
    free(tokens.ids);
}

// As a checkpoint or a shard stores it.
static void check_round_trip(const Tokenizer *tokenizer) {
    const TokenizerFiles files = {.json = tokenizer_json(tokenizer),
                                  .config = tokenizer_config(tokenizer)};
    Tokenizer *again;
    REQUIRE(tokenizer_parse(files, "the copy", &again) == STATUS_OK);
    REQUIRE(tokenizer_fingerprint(again) == tokenizer_fingerprint(tokenizer));
    tokenizer_destroy(again);
}

void fuzz(Text input) {
    TokenizerFiles files = {.json = take_part(&input)};
    files.config = take_part(&input);
    Tokenizer *tokenizer;
    if (accepted(tokenizer_parse(files, "the input", &tokenizer))) {
        use(tokenizer, input);
        check_round_trip(tokenizer);
        tokenizer_destroy(tokenizer);
    }
}
