// Which of the files that were found are data.
#pragma once

#include "data/files/inputs.h"
#include "tokenizer/chat/row_form.h"

// inputs_find, less what a folder or a glob brought along that is not data, which it lists: binary
// files, and the README and the settings that lie beside rows.
Status inputs_select(Paths paths, const RowFields *fields, bool documents_only, InputList *list);

// Takes the validation files out of the training files; or the reverse, if none would be left.
Status inputs_keep_apart(InputList *train, InputList *val);
