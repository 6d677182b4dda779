// An example in any of the usual forms, brought into the one that chat templates read.
#pragma once

#include "tokenizer/chat/row_form.h"

// Finding an answer renders the conversation again, so the work grows with the square of this.
enum { MOST_MESSAGES = 2000 };

typedef struct {
    json_t *variables; // `messages`, and whatever else the row has for its template
    json_t *messages;  // borrowed from those. Each has a role and a content that are strings
    bool is_learnt[MOST_MESSAGES];
} Conversation;

// The row must be a LINE_CONVERSATION. Free the conversation even if this fails.
Status conversation_read(const json_t *row, const RowFields *fields, Conversation *conversation);

// Takes only the role and content of each message.
Status conversation_read_verbatim(const json_t *row, const RowFields *fields,
                                  Conversation *conversation);

Status conversation_start(Conversation *conversation); // with no messages
Status conversation_say(Conversation *conversation, const char *role, Text content);
void conversation_free(Conversation *conversation);

// Refuses a LINE_COMPLETION that has a column which cannot be honoured.
Status completion_check(const json_t *row, const RowFields *fields);

// Its texts, as strings that the caller releases even if this fails.
Status completion_read(const json_t *row, const RowFields *fields, json_t **prompt,
                       json_t **completion);

bool message_has_role(const json_t *message, const char *role);
