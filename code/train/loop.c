// The steps of a run, and what is due between them: validation, metrics, checkpoints, stopping.

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/size.h"
#include "infer/score.h"
#include "train/run.h"
#include "train/sample_text.h"

#include <inttypes.h>

enum { MOST_SKIPS_IN_A_ROW = 10 };

// Steps, and the time that they alone took.
typedef struct {
    int64_t steps;
    double seconds;
} Pace;

typedef struct {
    Run *run;
    double began;    // the clock when the run would have begun, had it been one sitting
    double saved_at; // in the seconds of the run
    int64_t saved_step;
    int64_t skips_in_a_row;
    bool complete;
    Pace sitting, since_line;
} Loop;

typedef struct {
    char text[32];
} Duration;

static Duration duration(double seconds) {
    const int64_t whole = (int64_t)fmin(seconds + 0.5, 1e12);
    Duration result;
    if (whole >= 3600) {
        snprintf(result.text, sizeof result.text, "%" PRId64 "h %02dm", whole / 3600,
                 (int)(whole / 60 % 60));
    } else {
        snprintf(result.text, sizeof result.text, "%dm %02ds", (int)(whole / 60),
                 (int)(whole % 60));
    }
    return result;
}

static double tokens_per_s(const Settings *settings, Pace pace) {
    return (double)(pace.steps * settings->train.batch * settings->train.length) / pace.seconds;
}

static bool is_multiple(int64_t step, int64_t interval) {
    return interval > 0 && step % interval == 0;
}

// The part of the run that is done, by its steps or by its time budget.
static double part_done(const Run *run) {
    return settings_progress(run->settings, run->progress.step, run->progress.seconds);
}

static bool has_reached_stop(const Run *run) {
    const int64_t stop = run->settings->run.stop_after;
    return stop > 0 && run->progress.step >= stop;
}

// Leaves the first tensor that went wrong in the error message: a weight, or else a gradient.
static Status blame(Run *run) {
    const Model *model = trainer_lend_model(run->trainer);
    NamedTensors weights;
    TRY(name_weights(model_parameters(model), model_weights(model), &weights));
    const Status status = tensors_check_finite(run->backend, weights);
    free(weights.items);
    TRY(status);
    const Parameter *parameter;
    TRY(optimizer_find_fault(trainer_optimizer(run->trainer), &parameter));
    if (parameter == NULL) {
        return FAILED("the loss or the gradient's norm is not finite");
    }
    return FAILED("the gradient is not finite, first in %s", parameter->name);
}

static Status diverged(Loop *loop) {
    Run *run = loop->run;
    char remedy[96] = "";
    if (loop->saved_step > 0) {
        snprintf(remedy, sizeof remedy, ", or --resume-from %" PRId64 " with train.skip_batches",
                 loop->saved_step);
    }
    const Status status = blame(run);
    error_set("training diverged by step %" PRId64
              ", which was not saved: %s; try a lower optimizer.lr%s",
              run->progress.step, error_message(), remedy);
    return status;
}

// The ranks go by the clock of rank 0, so that they agree on the rate and on the end.
static Status read_clock(const Loop *loop, double *seconds) {
    Team *team = loop->run->options.team;
    *seconds = team_leads(team) ? clock_seconds() - loop->began : 0;
    return team_sum(team, STATUS_OK, seconds, 1);
}

static Status take_step(Loop *loop, MetricsLine *line) {
    Run *run = loop->run;
    const Settings *settings = run->settings;
    RunProgress *progress = &run->progress;
    const double lr = schedule_rate(&settings->schedule, progress->step, part_done(run));
    const double start = clock_seconds();
    StepOutcome outcome;
    TRY(trainer_step(run->trainer, progress->step, lr, &outcome));
    const double seconds = clock_seconds() - start;

    loop->sitting = (Pace){loop->sitting.steps + 1, loop->sitting.seconds + seconds};
    loop->since_line = (Pace){loop->since_line.steps + 1, loop->since_line.seconds + seconds};
    loop->skips_in_a_row = outcome.skipped ? loop->skips_in_a_row + 1 : 0;
    progress->step++;
    progress->loss = outcome.loss;
    progress->val_loss = NAN;
    progress->tokens_per_s = tokens_per_s(settings, loop->sitting);
    *line = (MetricsLine){.step = progress->step,
                          .loss = outcome.loss,
                          .lr = lr,
                          .gradient_norm = outcome.gradient_norm,
                          .tokens_per_s = tokens_per_s(settings, loop->since_line),
                          .skipped = outcome.skipped};
    if (outcome.skipped) {
        log_line("warning: step %" PRId64 " was skipped: its gradient is not finite", line->step);
    }
    return read_clock(loop, &progress->seconds);
}

static void show_progress(const Loop *loop) {
    const Settings *settings = loop->run->settings;
    const RunProgress *progress = &loop->run->progress;
    char steps[24] = "";
    double seconds_left = fmax(0, settings->run.seconds - progress->seconds);
    if (settings->run.seconds == 0) {
        const int64_t stop = settings->run.stop_after;
        const int64_t end = stop > 0 ? min_i64(stop, settings->train.steps) : settings->train.steps;
        snprintf(steps, sizeof steps, "/%" PRId64, settings->train.steps);
        seconds_left =
            loop->sitting.seconds / (double)loop->sitting.steps * (double)(end - progress->step);
    }
    log_progress("step %" PRId64 "%s  loss %.4f  %.0f tokens/s  %s left", progress->step, steps,
                 progress->loss, progress->tokens_per_s, duration(seconds_left).text);
}

static Status validate_if_due(Run *run, bool *validated) {
    const Settings *settings = run->settings;
    const int64_t step = run->progress.step;
    const bool last = part_done(run) == 1;
    Dataset *dataset = run->blueprint.dataset;
    *validated = false;
    const bool due = dataset_facts(dataset)->val_windows > 0 &&
                     (last || is_multiple(step, settings->train.eval_every));
    if (due || last) {
        TRY(trainer_synchronize(run->trainer));
    }
    if (!due) {
        return STATUS_OK;
    }
    const ScoreOptions options = {.sequences = settings->train.batch,
                                  .length = settings->train.length,
                                  .most_batches = last ? 0 : settings->train.eval_batches,
                                  .show_progress = last,
                                  .team = run->options.team};
    Score score;
    TRY(score_validation(trainer_lend_model(run->trainer), dataset, &options, &score));
    if (!score.interrupted) {
        *validated = true;
        run->progress.val_loss = score.loss;
        log_line("step %" PRId64 "  loss %.4f  val_loss %.4f", step, run->progress.loss,
                 score.loss);
    }
    return STATUS_OK;
}

// A skipped step may be one bad batch, so a run goes on, or ends well, after a few or after one.
static bool has_diverged(const Loop *loop, const MetricsLine *line, bool ending) {
    if (loop->skips_in_a_row >= MOST_SKIPS_IN_A_ROW) {
        return true;
    }
    return ending && (loop->skips_in_a_row > 1 || (line->validated && !isfinite(line->val_loss)));
}

// Weights that have just given no finite gradient must not push good checkpoints out.
static bool save_is_due(const Loop *loop) {
    const Settings *settings = loop->run->settings;
    const double minutes = settings->run.save_minutes;
    return loop->skips_in_a_row == 0 &&
           (is_multiple(loop->run->progress.step, settings->run.save_every) ||
            (minutes > 0 && loop->run->progress.seconds - loop->saved_at >= 60 * minutes));
}

static Status save(Loop *loop) {
    TRY(run_save(loop->run));
    loop->saved_step = loop->run->progress.step;
    return read_clock(loop, &loop->saved_at);
}

// Data that turns out to be damaged costs none of the steps before it.
static Status save_before_failing(Loop *loop, Status status) {
    Team *team = loop->run->options.team;
    status = team_settle(team, status);
    char *reason;
    if (status == STATUS_BAD_INPUT && loop->run->progress.step > loop->saved_step &&
        text_format(&reason, "%s", error_message()) == STATUS_OK) {
        if (team_settle(team, save(loop)) != STATUS_OK) {
            log_line("warning: %s", error_message());
        }
        error_set("%s", reason);
        free(reason);
    }
    return status;
}

static Status advance(Loop *loop, bool *ending) {
    Run *run = loop->run;
    const Settings *settings = run->settings;
    MetricsLine line;
    TRY(take_step(loop, &line));
    show_progress(loop);
    loop->complete = part_done(run) == 1;
    TRY(validate_if_due(run, &line.validated));
    TRY(team_leads(run->options.team) ? sample_text_if_due(run, loop->complete) : STATUS_OK);
    line.val_loss = run->progress.val_loss;
    TRY(read_clock(loop, &run->progress.seconds));
    line.seconds = run->progress.seconds;

    const RunOptions *options = &run->options;
    const bool wanted =
        options->observe == NULL || options->observe(options->observer, &run->progress);
    double requests_to_stop = !wanted || interrupt_signal() != 0;
    TRY(team_sum(options->team, STATUS_OK, &requests_to_stop, 1));
    *ending = loop->complete || has_reached_stop(run) || requests_to_stop > 0;
    if (*ending || line.validated || line.skipped ||
        is_multiple(line.step, settings->run.log_every)) {
        TRY(team_leads(options->team) ? metrics_append(&run->metrics, &line) : STATUS_OK);
        loop->since_line = (Pace){0};
    }
    if (has_diverged(loop, &line, *ending)) {
        return diverged(loop);
    }
    return *ending || save_is_due(loop) ? save(loop) : STATUS_OK;
}

// A finished run is validated again, since a signal may have cut that short.
static Status report_nothing_to_do(Run *run) {
    const int64_t step = run->progress.step;
    if (part_done(run) < 1) {
        log_line("step %" PRId64 " is not before run.stop_after, so there is nothing to do", step);
        return STATUS_OK;
    }
    log_line("the run is complete; raise %s to train further",
             run->settings->run.seconds > 0 ? "run.seconds" : "train.steps");
    bool validated;
    return validate_if_due(run, &validated);
}

Status run_train(Run *run) {
    const RunProgress *progress = &run->progress;
    if (part_done(run) == 1 || has_reached_stop(run)) {
        return team_settle(run->options.team, report_nothing_to_do(run));
    }
    Loop loop = {.run = run,
                 .began = clock_seconds() - progress->seconds,
                 .saved_at = progress->seconds,
                 .saved_step = progress->step};
    for (bool ending = false; !ending;) {
        TRY(save_before_failing(&loop, advance(&loop, &ending)));
    }
    log_line("%s step %" PRId64 " after %s, at %.0f tokens/s%s",
             loop.complete ? "finished" : "stopped at", progress->step,
             duration(progress->seconds).text, progress->tokens_per_s,
             loop.complete ? "" : "; add --resume to go on");
    return STATUS_OK;
}
