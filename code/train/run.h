// A training run: run_plan checks everything and writes nothing, run_start takes the memory and
// the folder, and run_train takes the steps.
#pragma once

#include "train/blueprint.h"
#include "train/metrics.h"
#include "train/trainer.h"

// Where a run stands.
typedef struct {
    int64_t step;          // finished steps
    double loss, val_loss; // at this step; NaN where unknown
    double seconds;        // over all sittings
    double tokens_per_s;   // of this sitting's steps alone; NaN before the first
} RunProgress;

typedef struct {
    const char *name;    // for a folder under runs/, if run.dir is auto
    bool resume;         // go on from the folder's newest good checkpoint, if it has any
    int64_t resume_from; // or from this step's; 0 for none
    bool dry;            // only run_plan will be called
    Team *team;          // whose ranks all make the same calls, with the same outcome; or NULL

    // If not NULL, is called after each step. Returning false saves and stops the run.
    bool (*observe)(void *observer, const RunProgress *progress);
    void *observer;
} RunOptions;

typedef struct {
    Settings *settings; // borrowed; the run fills in what they leave to it
    RunOptions options;
    bool wants_new_folder, resumed;
    Blueprint blueprint;
    Backend *backend;
    TrainingPlan plan;
    RunProgress progress;

    Trainer *trainer;
    int lock; // on the folder, or -1; this and the metrics are rank 0's
    Metrics metrics;
} Run;

// Close `run` even if this fails.
Status run_plan(Settings *settings, const RunOptions *options, Run *run);
Status run_start(Run *run);
void run_close(Run *run);

// Trains until the last step or run.seconds, run.stop_after or a signal, and saves.
Status run_train(Run *run);

// For a run that has an origin and data: safe_formats_choose, with the same outcome on every rank.
Status run_choose_formats(Run *run);

// Whether the ranks have state of their own, which each saves.
bool run_has_rank_files(const Run *run);

// Takes the state beside the weights from the checkpoint that is resumed.
Status run_restore(Run *run);

// Writes the checkpoint of the current step, then prunes the old ones.
Status run_save(Run *run);
