// Going on from a checkpoint with settings that may differ from its own.
#pragma once

#include "train/saved_model.h"

// Keeps the formats that the run chose for itself, and refuses changes that its state cannot
// follow. The shape and the tokenizer are saved_model_reconcile's business.
Status resume_adopt(const SavedModel *saved, Settings *settings);

// Says where the run goes on from, and all that has changed. The settings must be settled.
Status resume_report(const SavedModel *saved, const Settings *settings, const DataFacts *data);

// Refuses train.steps that the checkpoint is past. They are known only once the data is open.
Status resume_check_steps(const SavedModel *saved, const Settings *settings);
