#include "base/log.h"
#include "base/size.h"
#include "cli/command.h"
#include "infer/score.h"
#include "load/loaded_model.h"

#include <inttypes.h>

enum { DATA, LENGTH };

static Status report(Score score, int64_t text_bytes, int64_t window, Invocation *call) {
    const double bits = score.loss * (double)score.tokens / M_LN2;
    const double bits_per_byte = text_bytes > 0 ? bits / (double)text_bytes : NAN;
    if (!call->json) {
        printf("loss %.4f  perplexity %.3f", score.loss, exp(score.loss));
        if (text_bytes > 0) {
            printf("  bits per byte %.4f", bits_per_byte);
        }
        printf("  tokens %" PRId64 "  window %" PRId64 "\n", score.tokens, window);
    }
    TRY(result_number(call, "loss", score.loss));
    TRY(result_number(call, "perplexity", exp(score.loss)));
    TRY(result_number(call, "bits_per_byte", bits_per_byte));
    TRY(result_count(call, "window", window));
    return result_count(call, "tokens", score.tokens);
}

static Status score_dataset(LoadedModel *loaded, Dataset *dataset, int64_t length,
                            Invocation *call) {
    const int64_t batch_tokens = loaded->backend->traits.busy_tokens; // any gives the same score
    const int64_t windows = dataset_facts(dataset)->val_windows;
    const ScoreOptions options = {.sequences = min_i64(ceil_div(batch_tokens, length), windows),
                                  .length = length,
                                  .show_progress = true};
    if (windows == 0) {
        return BAD_INPUT("%s has nothing to score: it needs at least 2 tokens",
                         call->flags[DATA].text);
    }
    TRY(page_of_dataset(dataset, length, &loaded->page));
    TRY(loaded_model_place(loaded, options.sequences, length));
    Score score;
    TRY(score_validation(loaded->model, dataset, &options, &score));
    log_progress_end();
    if (!isfinite(score.loss)) {
        return FAILED("the loss is not finite; try precision.matmul=fp32");
    }
    int64_t text_bytes;
    TRY(dataset_val_bytes(dataset, &text_bytes));
    const Format matmul = (Format)loaded->saved.settings.precision.matmul;
    TRY(result_text(call, "matmul", arithmetic_name(matmul)));
    return report(score, text_bytes, length, call);
}

static Status evaluate(LoadedModel *loaded, Invocation *call) {
    Settings *settings = &loaded->saved.settings;
    TRY(settings_replace_data(settings, "data.val", call->flags[DATA].text, call->overrides));
    DataOptions options = settings_data(settings, NULL);
    options.train = (Paths){0};
    options.val_fraction = SETTING_AUTO;
    options.length = call->flags[LENGTH].given ? call->flags[LENGTH].count : options.length;
    Dataset *dataset;
    TRY(saved_model_open_data(&loaded->saved, options, &dataset));
    const Status status = score_dataset(loaded, dataset, options.length, call);
    dataset_close(dataset);
    return status;
}

static Status run_command(Invocation *call) {
    LoadedModel loaded;
    Status status = loaded_model_open(call->operands[0], call->overrides, &loaded);
    if (status == STATUS_OK) {
        status = evaluate(&loaded, call);
    }
    loaded_model_close(&loaded);
    return status;
}

const Command eval_command = {
    .name = "eval",
    .summary = "score a model on some data",
    .usage = "MODEL",
    .description =
        "Scores every token of the data but the first once, in consecutive windows. MODEL is a\n"
        "run folder, one of its checkpoints, a Hugging Face model folder, or hf:ORG/NAME.\n"
        "\n"
        "  octet eval runs/quickstart --data README.md precision.matmul=fp32\n",
    .least_operands = 1,
    .most_operands = 1,
    .takes_overrides = true,
    .flags =
        {
            [DATA] = {.name = "data",
                      .kind = FLAG_TEXT,
                      .placeholder = "FILE",
                      .required = true,
                      .help = "what to score: anything that data.train takes"},
            [LENGTH] = {.name = "length",
                        .kind = FLAG_COUNT,
                        .placeholder = "N",
                        .range = {1, 0x1p24},
                        .help = "predictions in a window (default: as in training)"},
        },
    .run = run_command,
};
