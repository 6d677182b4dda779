// A chat template, rendered as transformers' apply_chat_template renders it, and what rendering
// tells about it: where the answers lie, how they end, and what it leaves out.
#pragma once

#include "jinja/jinja.h"
#include "tokenizer/chat/conversation.h"
#include "tokenizer/tokenizer.h"

// Start from {0}.
typedef struct {
    Jinja *jinja;
    Jinja *for_tools; // the one named tool_use; or NULL
    json_t *tokens;   // bos_token and the like
    struct tm today;

    // Found by rendering small conversations.
    bool asks;      // add_generation_prompt adds something
    bool uses_date; // it may call strftime_now
    Buffer closer;  // what follows the last answer, up to its first special token; may be empty
    Buffer inner_closer; // the same after an earlier answer
    int32_t end;         // the token that ends `closer`; or NO_TOKEN
} ChatTemplate;

// Opens the tokenizer's template. Close it even if this fails.
Status chat_template_open(const Tokenizer *tokenizer, const struct tm *today,
                          ChatTemplate *template);
void chat_template_close(ChatTemplate *template);

// `messages` stand in for the conversation's own. Free the output even if this fails.
Status chat_template_render(const ChatTemplate *template, const Conversation *conversation,
                            json_t *messages, bool asks_for_answer, JinjaOutput *output);

static inline Text rendered_text(const JinjaOutput *output) {
    return (Text){output->text, output->size};
}

// Where the answer that is message `index` lies in the whole rendering, with the token that ends
// it. The span is empty if the template leaves the answer out.
Status chat_find_answer(const ChatTemplate *template, const Conversation *conversation,
                        const JinjaOutput *whole, size_t index, JinjaSpan *span);

// What of a conversation its template leaves out.
typedef struct {
    const char *field; // NULL for nothing
    size_t message;    // counted from 1; 0 for a column of the row
    bool is_plain;     // it is only text or the list of tools: no call, result or reasoning
} Omission;

Status chat_find_omission(const ChatTemplate *template, const Conversation *conversation,
                          const JinjaOutput *whole, Omission *omission);
