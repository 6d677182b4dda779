#include "run/divergence.h"

#include "base/memory.h"
#include "infer/score.h"

#include <inttypes.h>

// In nats, but for the last.
static const double OVER_GUESSING = 1.5;
static const double OVER_FIRST = 3;
static const double PART_OF_GUESSING = 0.6; // about what the tokens' frequencies alone give

enum { MOST_PROBES = 4 };

static double loss_of_guessing(const Run *run) {
    return log((double)run->blueprint.shape.vocab);
}

// A model that starts worse than guessing, as on a language that is new to it, varies widely too.
// One that starts well is ruined long before it is as bad as guessing.
bool loss_is_diverged(const Run *run, double loss) {
    const double guessing = loss_of_guessing(run);
    const double first = run->curve.first_loss;
    const double ceiling =
        first < guessing
            ? fmin(fmax(first + OVER_FIRST, PART_OF_GUESSING * guessing), guessing + OVER_GUESSING)
            : guessing + 2 * fmax(first - guessing, 0) + OVER_GUESSING;
    return !(loss <= ceiling);
}

Status divergence_probe(Run *run, double *loss) {
    const Settings *settings = run->settings;
    const ScoreOptions options = {.sequences = settings->train.batch,
                                  .length = settings->train.length,
                                  .data_offset = run->data_offset,
                                  .team = run->options.team};
    const int64_t next = run->progress.step + settings->train.skip_batches;
    *loss = NAN;
    for (int64_t step = next; step < next + MOST_PROBES && loss_is_diverged(run, *loss); step++) {
        Score score;
        const Status status = score_training_batch(trainer_lend_model(run->trainer),
                                                   run->blueprint.dataset, step, &options, &score);
        if (status == STATUS_BAD_INPUT) {
            *loss = run->progress.loss; // damaged data is the fault of the step that needs it
            return team_agree(options.team, STATUS_OK);
        }
        TRY(status);
        *loss = score.tokens > 0 ? score.loss : run->progress.loss;
    }
    return STATUS_OK;
}

// Leaves the first tensor that went wrong in the error message: a weight, or else a gradient.
static Status blame(Run *run) {
    NamedTensors weights;
    const Weights *store = &trainer_lend_model(run->trainer)->weights;
    TRY(name_weights(store, store->trained, &weights));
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

Status divergence_explain(Run *run, double loss, int64_t saved_step) {
    char remedy[96] = "";
    if (saved_step > 0) {
        snprintf(remedy, sizeof remedy, ", or --resume-from %" PRId64 " with train.skip_batches",
                 saved_step);
    }
    if (isfinite(loss)) {
        error_set("the loss is %.5g, where guessing at random gives %.3g and the run began at %.3g",
                  loss, loss_of_guessing(run), run->curve.first_loss);
    } else {
        blame(run);
    }
    error_set("training diverged by step %" PRId64
              ", which was not saved: %s; try a lower optimizer.lr%s",
              run->progress.step, error_message(), remedy);
    return STATUS_FAILED;
}
