// What `octet info` finds out. Each function adds keys to the result, in the order to show them in.
#pragma once

#include "cli/command.h"
#include "tokenizer/tokenizer.h"

Status info_machine(Invocation *call);

// A run folder, a checkpoint, an export or a Hugging Face folder.
bool info_is_model_folder(const char *path);
Status info_model_folder(Invocation *call, const char *path);

Status info_gguf(Invocation *call, const char *path);

// A shard, or a folder or a glob of them.
Status info_shards(Invocation *call, const char *path);

Status info_tokenizer(Invocation *call, const Tokenizer *tokenizer); // accepts NULL
