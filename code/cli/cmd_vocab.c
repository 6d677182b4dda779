#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "cli/document_flags.h"
#include "data/selection.h"
#include "data/vocab.h"

#include <sys/stat.h>

enum { SIZE, OUT, CHAT, FIELD, ENCODING, THREADS };

static bool same_file(const char *a, const char *b) {
    struct stat first;
    struct stat second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

// Before the work, which may be long.
static Status check_out(const char *out, const InputList *inputs) {
    if (path_is_folder(out) || path_has_suffix(out, "/")) {
        return BAD_INPUT("--out %s is a folder; name a file, such as tokenizer.json", out);
    }
    for (int64_t i = 0; i < inputs->count; i++) {
        if (same_file(out, inputs->items[i].path)) {
            return BAD_INPUT("--out %s is one of the inputs; choose another place", out);
        }
    }
    return STATUS_OK;
}

static Status save(const char *out, const char *json) {
    char *folder;
    TRY(path_parent(out, &folder));
    const Status status = folder_make(folder);
    free(folder);
    TRY(status);
    return file_write(out, json, strlen(json));
}

static RowFields row_fields(const Invocation *call) {
    return (RowFields){.text = call->flags[FIELD].text,
                       .prefers_text = true,
                       .encoding = call->flags[ENCODING].text};
}

static Status learn(Invocation *call, const InputList *inputs) {
    const FlagValue *flags = call->flags;
    TRY(check_out(flags[OUT].text, inputs));
    const Documents documents = {.inputs = inputs->items,
                                 .input_count = inputs->count,
                                 .fields = row_fields(call),
                                 .threads = (int)flags[THREADS].count};
    VocabPlan plan = {flags[SIZE].count, flags[CHAT].given};
    char *json;
    TRY(vocab_learn(documents, &plan, &json));
    const Status status = save(flags[OUT].text, json);
    free(json);
    TRY(status);
    log_line("%s: %lld tokens%s", flags[OUT].text, (long long)plan.size,
             plan.size < flags[SIZE].count
                 ? ", fewer than --size: every word of the text is a token"
                 : "");
    return result_count(call, "vocab_size", plan.size);
}

static Status run(Invocation *call) {
    InputList inputs = {0};
    const RowFields fields = row_fields(call);
    Status status =
        inputs_select((Paths){call->operands, call->operand_count}, &fields, true, &inputs);
    if (status == STATUS_OK) {
        status = learn(call, &inputs);
    }
    inputs_free(&inputs);
    return status;
}

const Command vocab_command = {
    .name = "vocab",
    .summary = "learn a tokenizer from text",
    .usage = "INPUT...",
    .description =
        "Learns a byte-level BPE tokenizer, which Hugging Face tokenizers can load too.\n"
        "\n" INPUT_HELP,
    .least_operands = 1,
    .most_operands = ANY_NUMBER,
    .flags =
        {
            [SIZE] = {.name = "size",
                      .kind = FLAG_COUNT,
                      .placeholder = "N",
                      .help = "tokens, counting the 256 bytes and <|endoftext|>",
                      .range = {257, MAX_VOCAB},
                      .required = true},
            [OUT] = {.name = "out",
                     .kind = FLAG_TEXT,
                     .placeholder = "FILE",
                     .help = "the tokenizer.json to write",
                     .required = true},
            [CHAT] = {.name = "chat",
                      .kind = FLAG_SWITCH,
                      .help = "add <|im_start|> and <|im_end|>, for chat"},
            [FIELD] = FIELD_FLAG,
            [ENCODING] = ENCODING_FLAG,
            [THREADS] = THREADS_FLAG,
        },
    .run = run,
};
