#include "base/clock.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/size.h"
#include "cli/loaded_model.h"
#include "infer/generate.h"

#include <errno.h>
#include <inttypes.h>
#include <unistd.h>

enum { PROMPT, TOKENS, TEMPERATURE, TOP_K, TOP_P, SEED };

static Status write_text(void *stream, Text text) {
    if (fwrite(text.bytes, 1, text.size, stream) != text.size || fflush(stream) != 0) {
        return FAILED("cannot write the text: %s", strerror(errno));
    }
    return STATUS_OK;
}

// On a terminal the prompt comes first, so that the whole reads as one text.
static Status stream_text(Model *model, Generation *generation, TokenList *tokens,
                          const char *prompt) {
    const bool terminal = isatty(STDOUT_FILENO);
    generation->listener = stdout;
    fputs(terminal ? prompt : "", stdout);
    const Status status = generate(model, generation, tokens);
    fputs(terminal ? "\n" : "", stdout);
    return status;
}

static Status report_ids(const TokenList *tokens, int64_t first, Invocation *call) {
    json_t *ids = json_array();
    TRY(result_set(call, "ids", ids));
    for (int64_t i = first; i < tokens->count; i++) {
        if (json_array_append_new(ids, json_integer(tokens->ids[i])) != 0) {
            return FAILED("out of memory");
        }
    }
    return STATUS_OK;
}

static Status collect_text(Model *model, Generation *generation, TokenList *tokens,
                           Invocation *call) {
    char *text = NULL;
    size_t size = 0;
    generation->listener = open_memstream(&text, &size);
    if (generation->listener == NULL) {
        return FAILED("out of memory");
    }
    const int64_t first = tokens->count;
    const double start = clock_seconds();
    Status status = generate(model, generation, tokens);
    const double seconds = clock_seconds() - start;
    fclose(generation->listener);
    if (status == STATUS_OK) {
        status = result_set(call, "text", json_of_bytes(text, size));
    }
    free(text);
    TRY(status);
    TRY(report_ids(tokens, first, call));
    return result_number(call, "tokens_per_s", (double)(tokens->count - first) / seconds);
}

// An empty prompt stands for the start of a document, or else of a line.
static Status encode_prompt(const Generation *generation, const char *prompt, TokenList *tokens) {
    if (prompt[0] == '\0' && generation->stop_token != NO_TOKEN) {
        TRY(RESERVE(&tokens->ids, &tokens->capacity, 1));
        tokens->ids[tokens->count++] = generation->stop_token;
        return STATUS_OK;
    }
    prompt = prompt[0] != '\0' ? prompt : "\n";
    TRY(tokenizer_encode(generation->tokenizer, (Text){prompt, strlen(prompt)}, tokens));
    return tokens->count > 0 ? STATUS_OK : BAD_INPUT("the prompt has no tokens");
}

static Generation generation_of(const SavedModel *saved, const FlagValue *flags) {
    const int64_t document_token = saved->settings.data.document_token;
    const bool own_separator = document_token >= 0 && document_token < saved->shape.vocab;
    return (Generation){
        .sampling = {.temperature = flags[TEMPERATURE].number,
                     .top_k = flags[TOP_K].count,
                     .top_p = flags[TOP_P].number},
        .seed = (uint64_t)flags[SEED].count,
        .most_tokens = flags[TOKENS].count,
        .vocab = saved->shape.vocab,
        .stop_token =
            own_separator ? (int32_t)document_token : tokenizer_end_of_text(saved->tokenizer),
        .tokenizer = saved->tokenizer,
        .emit = write_text,
    };
}

static Status continue_prompt(LoadedModel *loaded, Invocation *call, TokenList *tokens) {
    TRY(saved_model_need_tokenizer(&loaded->saved));
    const char *prompt = call->flags[PROMPT].text;
    Generation generation = generation_of(&loaded->saved, call->flags);
    TRY(encode_prompt(&generation, prompt, tokens));
    generation.context =
        min_i64(loaded->saved.settings.train.length, tokens->count + generation.most_tokens);
    TRY(loaded_model_place(loaded, 1, generation.context));
    if (tokens->count > generation.context) {
        log_line("warning: the model sees the last %" PRId64 " of the prompt's %" PRId64
                 " tokens; train.length=N changes that",
                 generation.context, tokens->count);
    }
    interrupt_catch();
    return call->json ? collect_text(loaded->model, &generation, tokens, call)
                      : stream_text(loaded->model, &generation, tokens, prompt);
}

static Status write_continuation(LoadedModel *loaded, Invocation *call) {
    TokenList tokens = {0};
    const Status status = continue_prompt(loaded, call, &tokens);
    free(tokens.ids);
    return status;
}

static Status run_command(Invocation *call) {
    return loaded_model_run(call, write_continuation);
}

const Command generate_command = {
    .name = "generate",
    .summary = "write text with a model",
    .usage = "MODEL",
    .description =
        "Streams a continuation of the prompt, and stops early at the end of a document. MODEL\n"
        "is a run folder or one of its checkpoints. It sees the last train.length tokens.\n"
        "\n"
        "  octet generate runs/quickstart --prompt \"static Status \" --tokens 400\n",
    .least_operands = 1,
    .most_operands = 1,
    .takes_overrides = true,
    .flags =
        {
            [PROMPT] = {.name = "prompt",
                        .kind = FLAG_TEXT,
                        .placeholder = "TEXT",
                        .fallback = "",
                        .help = "the text to continue"},
            [TOKENS] = {.name = "tokens",
                        .kind = FLAG_COUNT,
                        .placeholder = "N",
                        .fallback = "256",
                        .range = {0, 1e9},
                        .help = "the most tokens to write"},
            [TEMPERATURE] = {.name = "temperature",
                             .kind = FLAG_NUMBER,
                             .placeholder = "T",
                             .fallback = "0.8",
                             .help = "lower is tamer; 0 is greedy"},
            [TOP_K] = {.name = "top-k",
                       .kind = FLAG_COUNT,
                       .placeholder = "K",
                       .fallback = "0",
                       .help = "draw from the K likeliest; 0 for all"},
            [TOP_P] = {.name = "top-p",
                       .kind = FLAG_NUMBER,
                       .placeholder = "P",
                       .fallback = "1",
                       .range = {0, 1},
                       .help = "draw from the likeliest that add up to P"},
            [SEED] = {.name = "seed",
                      .kind = FLAG_COUNT,
                      .placeholder = "S",
                      .fallback = "1",
                      .help = "the same seed gives the same text"},
        },
    .run = run_command,
};
