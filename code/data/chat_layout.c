#include "base/memory.h"
#include "data/chat.h"
#include "data/rules.h"

#define LLAMA3_BEGIN "<|begin_of_text|>"
#define LLAMA3_START "<|start_header_id|>"
#define LLAMA3_END "<|eot_id|>"

// Llama 3.1 and later. Some of their templates put the day of the call here.
#define LLAMA3_KNOWLEDGE "Cutting Knowledge Date: December 2023"
#define LLAMA3_DATES LLAMA3_KNOWLEDGE "\nToday Date: 26 Jul 2024\n\n"

static bool mentions(const char *template, const char *words) {
    return template != NULL && strstr(template, words) != NULL;
}

static bool has_token(const Tokenizer *tokenizer, const char *name) {
    const Splitter *splitter = tokenizer_rules(tokenizer)->splitter;
    return splitter != NULL && splitter_added_token(splitter, text_of(name)) != NO_TOKEN;
}

// A system turn that the template spells out in one string, whose newline may be escaped.
static Text default_system(const char *template) {
    static const char header[] = CHATML_START "system";
    for (const char *at = strstr(template, header); at != NULL; at = strstr(at + 1, header)) {
        const char *newline = at + strlen(header);
        const char *content = newline + (strncmp(newline, "\\n", 2) == 0 ? 2 : newline[0] == '\n');
        const size_t size = strcspn(content, "<{}+\\");
        if (content > newline && strncmp(content + size, CHATML_END, strlen(CHATML_END)) == 0) {
            return (Text){content, size};
        }
    }
    return text_of("");
}

// Without ChatML's tokens its marks are ordinary text, but for the end of a turn: a model can only
// stop at a token.
static void lay_out_chatml(const Tokenizer *tokenizer, ChatLayout *layout) {
    const char *template = layout->usage.chat_template;
    const bool own_end =
        template != NULL ? mentions(template, CHATML_END) : has_token(tokenizer, CHATML_END);
    layout->name = "ChatML";
    layout->before_role = text_of(CHATML_START);
    layout->after_role = layout->after_turn = text_of("\n");
    layout->turn_end = own_end || layout->usage.end == NO_TOKEN
                           ? text_of(CHATML_END)
                           : tokenizer_token(tokenizer, layout->usage.end);
    if (mentions(template, "bos_token")) {
        layout->opening = tokenizer_token(tokenizer, layout->usage.start);
    }
    if (template != NULL) {
        layout->default_system = default_system(template);
    }
}

static void lay_out_llama3(ChatLayout *layout) {
    layout->name = "Llama 3";
    layout->opening = text_of(LLAMA3_BEGIN);
    layout->before_role = text_of(LLAMA3_START);
    layout->after_role = text_of("<|end_header_id|>\n\n");
    layout->turn_end = text_of(LLAMA3_END);
    layout->after_turn = text_of("");
    if (mentions(layout->usage.chat_template, LLAMA3_KNOWLEDGE)) {
        layout->system_preamble = text_of(LLAMA3_DATES);
    }
}

#define SPELT(text) (int)(text).size, (text).bytes

static Status write_template(const ChatLayout *layout, char **template) {
    return text_format(template,
                       "{{ '%.*s' }}{%% for message in messages %%}"
                       "{{ '%.*s' + message['role'] + '%.*s' + message['content']%s + '%.*s%.*s' }}"
                       "{%% endfor %%}"
                       "{%% if add_generation_prompt %%}{{ '%.*sassistant%.*s' }}{%% endif %%}",
                       SPELT(layout->opening), SPELT(layout->before_role),
                       SPELT(layout->after_role), layout->trims ? " | trim" : "",
                       SPELT(layout->turn_end), SPELT(layout->after_turn),
                       SPELT(layout->before_role), SPELT(layout->after_role));
}

static Status adapt(const Tokenizer *tokenizer, ChatLayout *layout, Tokenizer **adapted) {
    TokenizerUsage usage = layout->usage;
    usage.end = rules_find_token(tokenizer_rules(tokenizer), layout->turn_end);
    if (usage.chat_template != NULL && (usage.end == layout->usage.end || usage.end == NO_TOKEN)) {
        return STATUS_OK;
    }
    char *template = NULL;
    if (usage.chat_template == NULL) {
        TRY(write_template(layout, &template));
        usage.chat_template = template;
        usage.adds_start = false; // the template has all that a prompt needs
    }
    const Status status = tokenizer_with_usage(tokenizer, &usage, adapted);
    free(template);
    TRY(status);
    layout->usage = *tokenizer_usage(*adapted);
    return STATUS_OK;
}

Status chat_choose_layout(const Tokenizer *tokenizer, LineKind first_line, ChatLayout *layout,
                          Tokenizer **adapted) {
    const Text none = text_of("");
    *layout = (ChatLayout){.opening = none,
                           .default_system = none,
                           .system_preamble = none,
                           .usage = *tokenizer_usage(tokenizer)};
    *adapted = NULL;
    if (first_line != LINE_CONVERSATION) {
        return STATUS_OK;
    }
    const char *template = layout->usage.chat_template;
    const bool llama3 =
        template != NULL ? mentions(template, LLAMA3_START) : has_token(tokenizer, LLAMA3_START);
    if (template != NULL && (mentions(template, "<think>") || mentions(template, "<|im_sep|>") ||
                             (!llama3 && !mentions(template, CHATML_START)))) {
        return BAD_INPUT("the chat template of %s is neither plain ChatML nor Llama 3's; lay the "
                         "conversations out as \"prompt\" and \"completion\" texts",
                         tokenizer_name(tokenizer));
    }
    if (llama3) {
        lay_out_llama3(layout);
    } else {
        lay_out_chatml(tokenizer, layout);
    }
    layout->trims =
        template != NULL ? mentions(template, "| trim") || mentions(template, "|trim") : llama3;
    const bool is_bytes = tokenizer_json(tokenizer).size == 0;
    return is_bytes ? STATUS_OK : adapt(tokenizer, layout, adapted);
}
