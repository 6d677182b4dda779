// One message of OpenAI's or ShareGPT's form, as a chat template expects it.
#pragma once

#include "tokenizer/chat/row_form.h"

// Fills the object `message`. `*is_learnt` is set for an answer whose weight is not 0.
Status message_read(const json_t *source, json_t *message, bool *is_learnt);

// Wraps the description or the call of a function as OpenAI does, unless that is done. The copy is
// shallow but for "function", and is NULL if memory runs out.
json_t *function_wrapped(const json_t *function);

// NULL for a key that is absent, null, or an empty string or list.
json_t *filled_cell(const json_t *object, const char *key);

// A list or an object, which may be JSON inside a string. The caller releases it.
Status cell_decode(const json_t *cell, const char *name, json_t **value);

// A string, a number or a truth value as a string, which the caller releases.
Status cell_as_string(const json_t *cell, const char *name, json_t **string);

// A number, a truth value, or the text of one; NaN for anything else.
double cell_number(const json_t *cell);
