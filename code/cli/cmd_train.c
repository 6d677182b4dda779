#include "base/interrupt.h"
#include "base/log.h"
#include "cli/command.h"
#include "train/config.h"
#include "train/run.h"

#include <inttypes.h>
#include <limits.h>
#include <signal.h>

enum { RESUME, RESUME_FROM, DRY_RUN };

static Status report(const Run *run, Invocation *call) {
    const RunProgress *progress = &run->progress;
    TRY(result_count(call, "step", progress->step));
    TRY(result_number(call, "loss", progress->loss));
    TRY(result_number(call, "val_loss", progress->val_loss));
    TRY(result_number(call, "tokens_per_s", progress->tokens_per_s));
    TRY(result_number(call, "seconds", progress->seconds));
    TRY(result_count(call, "parameters", run->plan.parameters));
    TRY(result_bytes(call, "memory_bytes", run->plan.bytes));
    return result_text(call, "dir", run->settings->run.dir);
}

// What this prints is itself a config file.
static Status dry_run(const Run *run, Invocation *call) {
    if (plan_check_fit(run->backend, &run->plan) != STATUS_OK) {
        log_line("warning: %s", error_message());
    }
    if (call->json) {
        json_t *settings;
        TRY(report(run, call));
        TRY(config_to_json(run->settings, &settings));
        return result_set(call, "settings", settings);
    }
    TRY(config_print(run->settings, false, stdout));
    printf("\n# parameters: %" PRId64 "\n# memory: %zu bytes\n", run->plan.parameters,
           run->plan.bytes);
    return STATUS_OK;
}

static Status train(Run *run, Invocation *call) {
    TRY(run_start(run));
    interrupt_catch();
    // Neither the death of the log's reader nor a limit on file size is to end the run unsaved.
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    TRY(run_train(run));
    return report(run, call);
}

static Status plan_and_train(Settings *settings, Invocation *call) {
    // The config's name without its folder and its extension.
    char name[NAME_MAX - 15];
    snprintf(name, sizeof name, "%s", basename(call->operands[0]));
    char *dot = strrchr(name, '.');
    if (dot != NULL && dot != name) {
        *dot = '\0';
    }
    const RunOptions options = {.name = name,
                                .resume = call->flags[RESUME].given,
                                .resume_from = call->flags[RESUME_FROM].count,
                                .dry = call->flags[DRY_RUN].given};
    Run run;
    Status status = run_plan(settings, &options, &run);
    if (status == STATUS_OK) {
        status = options.dry ? dry_run(&run, call) : train(&run, call);
    }
    run_close(&run);
    return status;
}

static Status run_command(Invocation *call) {
    Settings settings;
    Status status = settings_load(call->operands[0], call->overrides, &settings);
    if (status == STATUS_OK) {
        status = plan_and_train(&settings, call);
    }
    settings_destroy(&settings);
    return status;
}

const Command train_command = {
    .name = "train",
    .summary = "train a model from a config file",
    .usage = "CONFIG",
    .description =
        "Trains the model that CONFIG describes, and keeps its checkpoints and metrics in a run\n"
        "folder. Only data.train must be set; `octet help settings` lists the rest. Ctrl-C\n"
        "finishes the step and saves.\n"
        "\n"
        "  octet train cfg/quickstart.cfg precision.matmul=fp8 train.steps=2k\n",
    .least_operands = 1,
    .most_operands = 1,
    .takes_overrides = true,
    .flags =
        {
            [RESUME] = {.name = "resume",
                        .help = "go on from the run folder's newest good checkpoint, if any"},
            [RESUME_FROM] = {.name = "resume-from",
                             .kind = FLAG_COUNT,
                             .placeholder = "STEP",
                             .range = {.least = 1},
                             .help = "go on from that step's checkpoint, and set later ones aside"},
            [DRY_RUN] = {.name = "dry-run",
                         .help = "print the settings, parameter count and memory; write nothing"},
        },
    .run = run_command,
};
