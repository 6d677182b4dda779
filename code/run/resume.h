// Going on from a checkpoint with settings that may differ from its own.
#pragma once

#include "run/run.h"

// Keeps the formats that the run chose for itself and what it would lose by a setting that is left
// out, and refuses changes that its state cannot follow. The shape and the tokenizer are
// saved_model_reconcile's business.
Status resume_adopt(const SavedModel *saved, const RunOptions *options, Settings *settings);

// What keeps the run's place in the data if train.batch has changed.
int64_t resume_data_offset(const SavedModel *saved, const Settings *settings);

// Refuses other data than the checkpoint's, unless that was asked for. Says where the run goes on
// from, and all that has changed. The settings must be settled.
Status resume_report(const SavedModel *saved, const RunOptions *options, const Settings *settings,
                     const DataFacts *data);

// Refuses train.steps that the checkpoint is past. They are known only once the data is open.
Status resume_check_steps(const SavedModel *saved, const Settings *settings);
