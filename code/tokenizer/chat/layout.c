// Settles the template and the end token of a model that is to learn from examples.
#include "base/memory.h"
#include "tokenizer/chat/chat.h"
#include "tokenizer/rules.h"

#define END_OF_TRANSMISSION "\x04"

// ChatML, with tools, calls and reasoning as Hermes and Qwen write them.
static const char SHIPPED_TEMPLATE[] =
    "{%- if tools %}\n"
    "    {{- '<|im_start|>system\\n<tools>\\n' }}\n"
    "    {%- for tool in tools %}{{ (tool | tojson) + '\\n' }}{% endfor %}\n"
    "    {{- '</tools>' + turn_end + '\\n' }}\n"
    "{%- endif %}\n"
    "{%- for message in messages %}\n"
    "    {{- '<|im_start|>' + message.role + '\\n' }}\n"
    "    {%- if message.reasoning_content %}\n"
    "        {{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}\n"
    "    {%- endif %}\n"
    "    {{- message.content or '' }}\n"
    "    {%- for call in message.tool_calls or [] %}\n"
    "        {%- if message.content or not loop.first %}{{ '\\n' }}{% endif %}\n"
    "        {{- '<tool_call>\\n{\"name\": \"' + call.function.name + '\", \"arguments\": ' }}\n"
    "        {{- (call.function.arguments | tojson) + '}\\n</tool_call>' }}\n"
    "    {%- endfor %}\n"
    "    {{- (answer_end if message.role == 'assistant' else turn_end) + '\\n' }}\n"
    "{%- endfor %}\n"
    "{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

static Status define_string(Buffer *source, const char *name, Text value) {
    TRY(buffer_append(source, text_of("{% set ")));
    TRY(buffer_append(source, text_of(name)));
    TRY(buffer_append(source, text_of(" = '")));
    for (size_t i = 0; i < value.size; i++) {
        TRY(buffer_append(source,
                          text_of(value.bytes[i] == '\'' || value.bytes[i] == '\\' ? "\\" : "")));
        TRY(buffer_append(source, text_slice(value, i, i + 1)));
    }
    return buffer_append(source, text_of("' %}\n"));
}

// With the terminator.
static Status finish_source(Buffer *source, const char *rest, TokenizerUsage *usage) {
    TRY(buffer_append(source, (Text){rest, strlen(rest) + 1}));
    usage->chat_template = source->bytes;
    return STATUS_OK;
}

static Status adapt(ChatLayout *layout, const TokenizerUsage *usage) {
    Tokenizer *adapted;
    TRY(tokenizer_with_usage(layout->tokenizer, usage, &adapted));
    tokenizer_destroy(layout->adapted);
    layout->tokenizer = layout->adapted = adapted;
    return STATUS_OK;
}

// A model can only stop at a token, so one that has none for it is given one.
static Status provide_end_token(ChatLayout *layout) {
    TokenizerUsage usage = *tokenizer_usage(layout->tokenizer);
    if (usage.end != NO_TOKEN || layout->options.is_verbatim) {
        return STATUS_OK;
    }
    const Rules *rules = tokenizer_rules(layout->tokenizer);
    usage.end = rules_find_token(rules, text_of(CHATML_END));
    if (usage.end == NO_TOKEN) {
        usage.end = rules_find_token(rules, text_of(END_OF_TRANSMISSION));
    }
    return adapt(layout, &usage);
}

// Turns end with the model's own end token. It may have ChatML's too, but in a base model that one
// was never trained, and a short fine-tune cannot tell it from the other unused ones.
static Status ship_template(ChatLayout *layout, Buffer *source) {
    TRY(provide_end_token(layout));
    TokenizerUsage usage = *tokenizer_usage(layout->tokenizer);
    const Text mark = text_of(CHATML_END);
    const Text end = usage.end != NO_TOKEN ? tokenizer_token(layout->tokenizer, usage.end) : mark;
    // An invisible byte is kept to the one place that needs it.
    TRY(define_string(source, "turn_end",
                      text_equal(end, text_of(END_OF_TRANSMISSION)) ? mark : end));
    TRY(define_string(source, "answer_end", end));
    TRY(buffer_append(source, text_of(usage.adds_start ? "{{- bos_token }}\n" : "")));
    TRY(finish_source(source, SHIPPED_TEMPLATE, &usage));
    layout->is_shipped = true;
    return adapt(layout, &usage);
}

// The token that ends the template's answers becomes the model's end token.
static Status follow_template(ChatLayout *layout, Buffer *source) {
    TokenizerUsage usage = *tokenizer_usage(layout->tokenizer);
    if (layout->template.end == NO_TOKEN) {
        return provide_end_token(layout);
    }
    if (layout->template.end == usage.end) {
        return STATUS_OK;
    }
    source->size = 0;
    if (strstr(usage.chat_template, "eos_token") != NULL) { // it is to render as it did
        TRY(define_string(source, "eos_token", tokenizer_token(layout->tokenizer, usage.end)));
        TRY(finish_source(source, usage.chat_template, &usage));
    }
    usage.end = layout->template.end;
    return adapt(layout, &usage);
}

static Status read_date(const char *date, struct tm *day) {
    const time_t now = time(NULL);
    localtime_r(&now, day);
    day->tm_hour = day->tm_min = day->tm_sec = 0;
    const char *rest = date != NULL ? strptime(date, "%Y-%m-%d", day) : "";
    if (rest == NULL || *rest != '\0') {
        return BAD_INPUT("data.date is \"%s\"; write it as in 2025-12-31", date);
    }
    return STATUS_OK;
}

static Status open_template(ChatLayout *layout, Buffer *source) {
    struct tm today;
    TRY(read_date(layout->options.date, &today));
    TRY(ALLOCATE(&layout->has_warned, 1));
    if (tokenizer_usage(layout->tokenizer)->chat_template == NULL) {
        TRY(ship_template(layout, source));
    }
    TRY(chat_template_open(layout->tokenizer, &today, &layout->template));
    return follow_template(layout, source);
}

Status chat_layout_open(const Tokenizer *tokenizer, LineKind first_line, const RowFields *fields,
                        const ChatOptions *options, ChatLayout *layout) {
    *layout = (ChatLayout){.options = *options, .fields = *fields, .tokenizer = tokenizer};
    if (first_line != LINE_CONVERSATION) {
        return provide_end_token(layout);
    }
    Buffer source = {0};
    const Status status = open_template(layout, &source);
    free(source.bytes);
    return status;
}

void chat_layout_close(ChatLayout *layout) {
    chat_template_close(&layout->template);
    tokenizer_destroy(layout->adapted);
    free(layout->has_warned);
    *layout = (ChatLayout){0};
}
