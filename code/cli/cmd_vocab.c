#include "base/log.h"
#include "base/memory.h"
#include "base/output.h"
#include "cli/document_flags.h"
#include "data/text/selection.h"
#include "data/vocab.h"

enum { SIZE, OUT, CHAT, FIELD, ENCODING, THREADS, FORCE };

// Before the work, which may be long.
static Status check_out(const Output *out, const InputList *inputs) {
    for (int64_t i = 0; i < inputs->count; i++) {
        TRY(output_spare_input(out->path, inputs->items[i].path));
    }
    return output_check(out);
}

static RowFields row_fields(const Invocation *call) {
    return (RowFields){.text = call->flags[FIELD].text,
                       .prefers_text = true,
                       .encoding = call->flags[ENCODING].text};
}

static Status learn(Invocation *call, const InputList *inputs) {
    const FlagValue *flags = call->flags;
    const Output out = {.path = flags[OUT].text, .force = flags[FORCE].given};
    TRY(check_out(&out, inputs));
    const Documents documents = {.inputs = inputs->items,
                                 .input_count = inputs->count,
                                 .fields = row_fields(call),
                                 .threads = (int)flags[THREADS].count};
    VocabPlan plan = {flags[SIZE].count, flags[CHAT].given};
    char *json;
    TRY(vocab_learn(documents, &plan, &json));
    const Status status = output_write(&out, json, strlen(json));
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
            [FORCE] = {.name = "force", .help = "replace a file that is at --out"},
        },
    .run = run,
};
