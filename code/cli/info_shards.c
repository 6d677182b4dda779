#include "cli/info.h"
#include "data/files/shard.h"

Status info_tokenizer(Invocation *call, const Tokenizer *tokenizer) {
    if (tokenizer == NULL) {
        TRY(result_set(call, "tokenizer", json_null()));
        return result_set(call, "chat_template", json_false());
    }
    TRY(result_text(call, "tokenizer", tokenizer_json(tokenizer).size > 0 ? "bpe" : "bytes"));
    return result_set(call, "chat_template",
                      json_boolean(tokenizer_usage(tokenizer)->chat_template != NULL));
}

static Status describe_tokenizer(Invocation *call, const char *path, const ShardHeader *header) {
    TRY(result_count(call, "vocab", header->vocab));
    TRY(result_set(call, "document_token",
                   header->document_token != NO_TOKEN ? json_integer(header->document_token)
                                                      : json_null()));
    Tokenizer *tokenizer;
    TRY(shard_read_tokenizer(path, header, &tokenizer));
    const Status status = info_tokenizer(call, tokenizer);
    tokenizer_destroy(tokenizer);
    return status;
}

static Status describe_shards(Invocation *call, const char *path, const InputList *inputs) {
    ShardHeader first = {0};
    int64_t tokens = 0;
    int64_t bytes = 0;
    for (const Input *input = inputs->items; input < inputs->items + inputs->count; input++) {
        if (input->kind != INPUT_SHARD) {
            return BAD_INPUT("%s is not a model, a run folder, a GGUF file or shards; for other "
                             "data, see `octet train --data %s --dry-run`",
                             path, path);
        }
        ShardHeader header;
        TRY(shard_read_header(input, &header));
        first = input == inputs->items ? header : first;
        if (header.tokenizer_fingerprint != first.tokenizer_fingerprint) {
            return BAD_INPUT("%s was made with another tokenizer than %s", input->path,
                             inputs->items->path);
        }
        tokens += header.tokens;
        bytes += input->size;
    }
    TRY(result_text(call, "kind", "shards"));
    TRY(result_count(call, "files", inputs->count));
    TRY(result_count(call, "file_bytes", bytes));
    TRY(result_count(call, "tokens", tokens));
    return describe_tokenizer(call, inputs->items->path, &first);
}

Status info_shards(Invocation *call, const char *path) {
    InputList inputs = {0};
    Status status = inputs_find((Paths){&path, 1}, false, &inputs);
    if (status == STATUS_OK) {
        status = describe_shards(call, path, &inputs);
    }
    inputs_free(&inputs);
    return status;
}
