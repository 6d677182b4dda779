#include "tokenizer/chat/template.h"

#include "base/json.h"
#include "base/memory.h"
#include "tokenizer/rules.h"

#define PROBE "octetprobe"

enum { MOST_CLOSER_BYTES = 256 };

static Status fill_variables(const ChatTemplate *template, const Conversation *conversation,
                             json_t *variables) {
    const bool failed = json_object_update(variables, template->tokens) != 0 ||
                        json_object_update(variables, conversation->variables) != 0;
    return failed ? FAILED("out of memory") : STATUS_OK;
}

Status chat_template_render(const ChatTemplate *template, const Conversation *conversation,
                            json_t *messages, bool asks_for_answer, JinjaOutput *output) {
    jinja_output_free(output);
    json_t *variables = json_object();
    Status status = fill_variables(template, conversation, variables);
    if (status == STATUS_OK) {
        status = json_put(variables, "messages", json_incref(messages));
    }
    if (status == STATUS_OK) {
        status = json_put(variables, "add_generation_prompt", json_boolean(asks_for_answer));
    }
    if (status == STATUS_OK) {
        const bool has_tools = json_is_array(json_object_get(variables, "tools"));
        status =
            jinja_render(has_tools && template->for_tools ? template->for_tools : template->jinja,
                         variables, &template->today, output);
    }
    if (status == STATUS_BAD_INPUT) {
        error_prefix("the chat template");
    }
    json_decref(variables);
    return status;
}

// The longest special token that starts the text.
static int32_t special_token_at(const Tokenizer *tokenizer, Text text) {
    const Splitter *splitter = tokenizer_rules(tokenizer)->splitter;
    const int32_t end = tokenizer_usage(tokenizer)->end;
    for (; text.size > 0 && white_space_at(text, 0) == 0; text.size--) {
        const int32_t id = splitter != NULL ? splitter_added_token(splitter, text) : NO_TOKEN;
        if (id != NO_TOKEN || text_equal(text, tokenizer_token(tokenizer, end))) {
            return id != NO_TOKEN ? id : end;
        }
    }
    return NO_TOKEN;
}

// What follows the probe: up to the first special token, or else the end of its first line.
static Status read_closer(const Tokenizer *tokenizer, const JinjaOutput *output, Buffer *closer,
                          int32_t *end) {
    const char *probe = strstr(output->text, PROBE);
    const char *after = probe != NULL ? probe + strlen(PROBE) : "";
    const Text tail = {after, strnlen(after, MOST_CLOSER_BYTES)};
    size_t size = 0;
    *end = NO_TOKEN;
    for (size_t i = 0; i < tail.size && *end == NO_TOKEN && (size == 0 || after[i] != '\n'); i++) {
        *end = special_token_at(tokenizer, text_slice(tail, i, tail.size));
        if (white_space_at(tail, i) == 0) {
            size = i + (*end != NO_TOKEN ? tokenizer_token(tokenizer, *end).size : 1);
        }
    }
    return buffer_append(closer, text_slice(tail, 0, size < tail.size ? size : tail.size));
}

static Status probe(const Tokenizer *tokenizer, ChatTemplate *template, Conversation *chat,
                    JinjaOutput *output) {
    TRY(conversation_start(chat));
    TRY(conversation_say(chat, "user", text_of("Hi")));
    TRY(chat_template_render(template, chat, chat->messages, true, output));
    const size_t asking_size = output->size;
    TRY(chat_template_render(template, chat, chat->messages, false, output));
    template->asks = asking_size > output->size;

    TRY(conversation_say(chat, "assistant", text_of(PROBE)));
    TRY(chat_template_render(template, chat, chat->messages, false, output));
    TRY(read_closer(tokenizer, output, &template->closer, &template->end));

    int32_t inner_end;
    TRY(conversation_say(chat, "user", text_of("\nHi")));
    TRY(chat_template_render(template, chat, chat->messages, false, output));
    return read_closer(tokenizer, output, &template->inner_closer, &inner_end);
}

static Status parse(const Tokenizer *tokenizer, const char *source, ChatTemplate *template,
                    Jinja **jinja) {
    template->uses_date |= strstr(source, "strftime_now") != NULL;
    const Status status = jinja_parse(source, jinja);
    if (status != STATUS_OK) {
        error_prefix("the chat template of %s", tokenizer_name(tokenizer));
    }
    return status;
}

Status chat_template_open(const Tokenizer *tokenizer, const struct tm *today,
                          ChatTemplate *template) {
    const TokenizerUsage *usage = tokenizer_usage(tokenizer);
    *template = (ChatTemplate){
        .tokens = json_incref(usage->special_tokens), .today = *today, .end = NO_TOKEN};
    TRY(parse(tokenizer, usage->chat_template, template, &template->jinja));
    const char *for_tools = json_text_at(usage->named_templates, "tool_use");
    if (for_tools != NULL) {
        TRY(parse(tokenizer, for_tools, template, &template->for_tools));
    }
    Conversation chat;
    JinjaOutput output = {0};
    const Status status = probe(tokenizer, template, &chat, &output);
    jinja_output_free(&output);
    conversation_free(&chat);
    // A template may refuse these conversations, and yet take the user's.
    return status == STATUS_BAD_INPUT ? STATUS_OK : status;
}

void chat_template_close(ChatTemplate *template) {
    jinja_destroy(template->jinja);
    jinja_destroy(template->for_tools);
    json_decref(template->tokens);
    free(template->closer.bytes);
    free(template->inner_closer.bytes);
    *template = (ChatTemplate){0};
}
