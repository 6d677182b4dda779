#include "data/chat.h"

#include "base/memory.h"
#include "base/size.h"

// An example on its way to tokens. Text gathers until a turn ends, so that it is split into words
// as the whole conversation would be.
typedef struct {
    const ChatLayout *layout;
    Encoder *encoder;
    TokenList *tokens;
    Buffer text;
    TokenList header; // the ids of the text before a turn's content
} Builder;

static void builder_free(Builder *builder) {
    free(builder->text.bytes);
    free(builder->header.ids);
}

static Text string_text(const json_t *string) {
    return (Text){json_string_value(string), json_string_length(string)};
}

// Python's strip(), which Jinja's trim is, takes the four separator controls as well.
static size_t space_at(Text text, size_t place) {
    const bool separator = text.bytes[place] >= 0x1c && text.bytes[place] <= 0x1f;
    return separator ? 1 : white_space_at(text, place);
}

static Text trimmed(Text text) {
    size_t start = text.size;
    size_t end = 0;
    for (size_t place = 0; place < text.size;) {
        const size_t space = space_at(text, place);
        if (space == 0) {
            start = end == 0 ? place : start;
            end = place + 1;
        }
        place += size_max(space, 1);
    }
    return text_slice(text, end > 0 ? start : 0, end);
}

static void mark_answer(TokenList *tokens, int64_t first) {
    for (int64_t i = first; i < tokens->count; i++) {
        tokens->ids[i] |= TOKEN_IS_ANSWER;
    }
}

// Gathers what comes before a turn's content, and appends the ids of all that is gathered.
static Status add_header(Builder *builder, Text role, TokenList *tokens) {
    TRY(buffer_append(&builder->text, builder->layout->before_role));
    TRY(buffer_append(&builder->text, role));
    TRY(buffer_append(&builder->text, builder->layout->after_role));
    return encoder_encode(builder->encoder, buffer_text(&builder->text), tokens);
}

static Status add_turn(Builder *builder, Text role, Text preamble, Text content, bool is_answer) {
    const ChatLayout *layout = builder->layout;
    TokenList *tokens = builder->tokens;
    Buffer *text = &builder->text;
    builder->header.count = 0;
    TRY(add_header(builder, role, &builder->header));
    TRY(buffer_append(text, preamble));
    TRY(buffer_append(text, layout->trims ? trimmed(content) : content));
    TRY(buffer_append(text, layout->turn_end));
    int64_t first = tokens->count;
    TRY(encoder_encode(builder->encoder, buffer_text(text), tokens));
    // A token that joins the header's newline to the content belongs to the answer.
    for (int64_t i = 0; i < builder->header.count && first < tokens->count &&
                        tokens->ids[first] == builder->header.ids[i];
         i++) {
        first++;
    }
    if (is_answer) {
        mark_answer(tokens, first);
    }
    text->size = 0;
    return buffer_append(text, layout->after_turn);
}

static Status add_default_system(Builder *builder) {
    const ChatLayout *layout = builder->layout;
    if (layout->default_system.size + layout->system_preamble.size == 0) {
        return STATUS_OK;
    }
    return add_turn(builder, text_of("system"), layout->system_preamble, layout->default_system,
                    false);
}

static Status add_message(Builder *builder, const json_t *message, size_t index, bool may_answer) {
    const ChatLayout *layout = builder->layout;
    const json_t *role = json_object_get(message, "role");
    const json_t *content = json_object_get(message, "content");
    if (json_array_size(json_object_get(message, "tool_calls")) > 0) {
        return BAD_INPUT("message %zu has tool_calls, which are not supported", index + 1);
    }
    if (!json_is_string(role) || !json_is_string(content)) {
        return BAD_INPUT("message %zu needs a \"role\" and a \"content\" that are strings",
                         index + 1);
    }
    const Text name = string_text(role);
    const bool is_system = text_equal(name, text_of("system"));
    const bool is_assistant = text_equal(name, text_of("assistant"));
    if (!is_system && !is_assistant && !text_equal(name, text_of("user"))) {
        return BAD_INPUT(
            "message %zu has the role \"%s\"; the roles are system, user and assistant", index + 1,
            name.bytes);
    }
    if (index == 0 && !is_system) {
        TRY(add_default_system(builder));
    }
    const Text preamble = index == 0 && is_system ? layout->system_preamble : text_of("");
    return add_turn(builder, name, preamble, string_text(content), is_assistant && may_answer);
}

// The context's answers are not learnt.
static Status add_conversation(Builder *builder, const json_t *context, const json_t *messages) {
    if (builder->layout->name == NULL) {
        return BAD_INPUT("a conversation follows prompts of plain text; put a conversation first");
    }
    const size_t before = json_array_size(context);
    TRY(buffer_append(&builder->text, builder->layout->opening));
    for (size_t i = 0; i < before; i++) {
        TRY(add_message(builder, json_array_get(context, i), i, false));
    }
    for (size_t i = 0; i < json_array_size(messages); i++) {
        TRY(add_message(builder, json_array_get(messages, i), before + i, true));
    }
    return encoder_encode(builder->encoder, buffer_text(&builder->text), builder->tokens);
}

// The two are encoded apart, since the model will be given the prompt alone.
static Status add_completion(const Builder *builder, Text prompt, Text completion) {
    const TokenizerUsage *usage = &builder->layout->usage;
    TokenList *tokens = builder->tokens;
    TRY(tokens_append(tokens, &usage->start, usage->adds_start));
    TRY(encoder_encode(builder->encoder, prompt, tokens));
    const int64_t first = tokens->count;
    TRY(encoder_encode(builder->encoder, completion, tokens));
    TRY(tokens_append(tokens, &usage->end, usage->end != NO_TOKEN));
    mark_answer(tokens, first);
    return STATUS_OK;
}

static Status add_line(Builder *builder, const json_t *line) {
    const json_t *messages = json_object_get(line, "messages");
    const json_t *prompt = json_object_get(line, "prompt");
    const json_t *completion = json_object_get(line, "completion");
    if (json_is_array(messages)) {
        return add_conversation(builder, NULL, messages);
    }
    if (json_is_array(prompt) && json_is_array(completion)) {
        return add_conversation(builder, prompt, completion);
    }
    if (json_is_string(prompt) && json_is_string(completion)) {
        return add_completion(builder, string_text(prompt), string_text(completion));
    }
    return BAD_INPUT("the data began with examples, so this line too needs a list of \"messages\", "
                     "or a \"prompt\" and a \"completion\"");
}

Status chat_encode(const ChatLayout *layout, Encoder *encoder, const json_t *line,
                   TokenList *tokens) {
    Builder builder = {.layout = layout, .encoder = encoder, .tokens = tokens};
    const int64_t first = tokens->count;
    const Status status = add_line(&builder, line);
    builder_free(&builder);
    if (status == STATUS_OK && tokens->count > first) { // nothing predicts the first token
        tokens->ids[first] = (tokens->ids[first] & TOKEN_ID_MASK) | TOKEN_IS_FIRST;
    }
    return status;
}

static Status add_question(Builder *builder, Text message) {
    TRY(buffer_append(&builder->text, builder->layout->opening));
    TRY(add_default_system(builder));
    TRY(add_turn(builder, text_of("user"), text_of(""), message, false));
    return add_header(builder, text_of("assistant"), builder->tokens);
}

Status chat_prompt(const Tokenizer *tokenizer, Text message, TokenList *tokens) {
    ChatLayout layout;
    Tokenizer *adapted;
    TRY(chat_choose_layout(tokenizer, LINE_CONVERSATION, &layout, &adapted));
    Builder builder = {.layout = &layout, .tokens = tokens};
    Status status = encoder_create(tokenizer, &builder.encoder);
    if (status == STATUS_OK) {
        status = add_question(&builder, message);
    }
    encoder_destroy(builder.encoder);
    builder_free(&builder);
    tokenizer_destroy(adapted);
    return status;
}
