// Lays out conversations, and prompts with their completions, as tokens, and marks the answers.
#pragma once

#include "data/encoder.h"
#include "data/jsonl.h"

#define CHATML_START "<|im_start|>"
#define CHATML_END "<|im_end|>"

// A turn is: before_role, the role, after_role, the content, turn_end, after_turn.
// Its texts are constants, or borrowed from the tokenizer.
typedef struct {
    const char *name; // NULL for prompts and completions of plain text
    Text opening;
    Text before_role, after_role, turn_end, after_turn;
    Text default_system;  // for conversations that have no system turn; may be empty
    Text system_preamble; // starts the system turn, and forces one; may be empty
    bool trims;           // the white space around each content
    TokenizerUsage usage;
} ChatLayout;

// We run no Jinja: the layout is recognised in the tokenizer's template, or else chosen by its
// added tokens. If the tokenizer lacks the layout's template or end token, `*adapted` is a copy
// that has them, to be saved with the model and destroyed by the caller; otherwise it is NULL.
Status chat_choose_layout(const Tokenizer *tokenizer, LineKind first_line, ChatLayout *layout,
                          Tokenizer **adapted);

// Appends the marked tokens of one line of JSONL.
Status chat_encode(const ChatLayout *layout, Encoder *encoder, const json_t *line,
                   TokenList *tokens);

// Appends the plain ids that ask a model for its answer to one message from the user, or fails if
// the tokenizer's template is unknown.
Status chat_prompt(const Tokenizer *tokenizer, Text message, TokenList *tokens);
