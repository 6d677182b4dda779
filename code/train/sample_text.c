#include "train/sample_text.h"

#include "base/interrupt.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/terminal.h"
#include "base/utf8.h"
#include "infer/generate.h"

#include <inttypes.h>

static const Sampling SAMPLING = {.temperature = 0.8, .top_p = 1};

Status sample_text_check(const Run *run) {
    const Dataset *dataset = run->blueprint.dataset;
    const Settings *settings = run->settings;
    if (settings->run.sample_tokens == 0 && settings->run.sample_prompt != NULL) {
        log_line("warning: run.sample_prompt is unused while run.sample_tokens is 0");
    }
    if (settings->run.sample_tokens > 0 && dataset != NULL &&
        dataset_facts(dataset)->tokenizer == NULL) {
        return BAD_INPUT("run.sample_tokens needs a tokenizer, and this data has none; name the "
                         "one that made its token ids with data.tokenizer");
    }
    return STATUS_OK;
}

static Status collect(void *buffer, Text text, bool *enough) {
    *enough = interrupt_signal() != 0;
    return buffer_append(buffer, text);
}

// Every sample of a run has the same random draws, so that they differ only by what was learnt.
static Generation describe(const Run *run, Buffer *text) {
    const DataFacts *data = dataset_facts(run->blueprint.dataset);
    Generation generation = {.tokenizer = data->tokenizer,
                             .vocab = run->blueprint.shape.vocab,
                             .separator = data->document_token,
                             .sampling = SAMPLING,
                             .seed = run->plan.seed,
                             .most_tokens = run->settings->run.sample_tokens,
                             .reread = run->plan.model.length,
                             .emit = collect,
                             .listener = text};
    end_tokens_add(&generation.ends, data->document_token);
    usage_add_ends(tokenizer_usage(data->tokenizer), &generation.ends);
    return generation;
}

static Status append_prompt(const char *prompt, Buffer *text) {
    char *mended;
    size_t size;
    TRY(utf8_mend(prompt, strlen(prompt), &mended, &size));
    const Status status = buffer_append(text, (Text){mended, size});
    free(mended);
    return status;
}

static Status compose(Run *run, Buffer *text) {
    const char *prompt = run->settings->run.sample_prompt;
    prompt = prompt != NULL ? prompt : "";
    TRY(append_prompt(prompt, text));
    const Generation generation = describe(run, text);
    TokenList tokens = {0};
    GenerationSpeed speed;
    Status status = generation_encode(&generation, prompt, &tokens);
    if (status == STATUS_OK) {
        status = generate(trainer_lend_model(run->trainer), &generation, &tokens, &speed);
    }
    free(tokens.ids);
    return status;
}

// A young model writes any bytes, and a log file is bound for a terminal too. The samples' own file
// has the exact text.
static Status show(Text text) {
    char *shown;
    TRY(ALLOCATE(&shown, (int64_t)(MOST_ESCAPE_BYTES * text.size + 1)));
    const size_t size = terminal_escape(text.bytes, text.size, shown);
    for (size_t start = 0; start <= size;) {
        const size_t length = strcspn(shown + start, "\n");
        log_line("  | %.*s", (int)strcspn(shown + start, "\r\n"), shown + start);
        start += length + 1;
    }
    free(shown);
    return STATUS_OK;
}

Status sample_text_if_due(Run *run, bool last) {
    const int64_t step = run->progress.step;
    const int64_t every = run->settings->train.eval_every;
    if (run->settings->run.sample_tokens == 0 || !(last || (every > 0 && step % every == 0))) {
        return STATUS_OK;
    }
    Buffer text = {0};
    Status status = STATUS_OK;
    if (compose(run, &text) != STATUS_OK) {
        log_line("warning: step %" PRId64 " has no sample: %s", step, error_message());
    } else if (interrupt_signal() == 0) {
        status = metrics_append_sample(&run->metrics, step, buffer_text(&text).bytes, text.size);
        status = status == STATUS_OK ? show(buffer_text(&text)) : status;
    }
    free(text.bytes);
    return status;
}
