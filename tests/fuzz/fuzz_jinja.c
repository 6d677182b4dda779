// The input is a chat template, and a row of JSON for it to lay out.

#include "base/json.h"
#include "fuzz/fuzz.h"
#include "tokenizer/chat/chat.h"

#include <stdlib.h>

static const char USUAL_ROW[] =
    "{\"tools\": [{\"name\": \"f\", \"parameters\": {\"x\": [1.5, null]}}], \"messages\": ["
    "{\"role\": \"user\", \"content\": \" Hi \\u00e9\"},"
    "{\"role\": \"assistant\", \"content\": \"Yo\"},"
    "{\"role\": \"user\", \"content\": \"2\"}, {\"role\": \"assistant\", \"content\": \"\"}]}";

static void lay_out(const Tokenizer *tokenizer, const json_t *row) {
    const ChatOptions options = {.date = "2025-01-31", .only_shows = true};
    ChatLayout layout;
    Encoder *encoder;
    TokenList tokens = {0};
    REQUIRE(encoder_create(tokenizer, &encoder) == STATUS_OK);
    if (accepted(chat_layout_open(tokenizer, LINE_CONVERSATION, &(RowFields){.text = "text"},
                                  &options, &layout))) {
        *layout.has_warned = true;
        accepted(chat_encode(&layout, encoder, row, &tokens));
    }
    for (int64_t i = 0; i < tokens.count; i++) {
        REQUIRE((tokens.ids[i] & TOKEN_ID_MASK) < tokenizer_vocab(tokenizer));
    }
    chat_layout_close(&layout);
    encoder_destroy(encoder);
    free(tokens.ids);
}

void fuzz(Text input) {
    const Text source = take_part(&input);
    const Text line = input.size > 0 ? input : text_of(USUAL_ROW);
    json_t *row = json_loadb(line.bytes, line.size, JSON_ALLOW_NUL, NULL);
    json_t *config = json_object();
    REQUIRE(json_put(config, "chat_template", json_of_bytes(source.bytes, source.size)) ==
            STATUS_OK);
    Tokenizer *tokenizer;
    REQUIRE(tokenizer_create(text_of(""), config, "the input", &tokenizer) == STATUS_OK);
    lay_out(tokenizer, row);
    tokenizer_destroy(tokenizer);
    json_decref(config);
    json_decref(row);
}
