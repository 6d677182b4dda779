// A model and its optimizer on a device, taking whole training steps.
#pragma once

#include "train/plan.h"

// Fills in the batch of a step. It must give the same batch whenever it is asked for that step.
typedef struct {
    Status (*fill)(void *context, int64_t step, const Batch *batch);
    void *context;
} BatchSource;

typedef struct {
    double loss;          // the mean over the batch, before the update
    double gradient_norm; // before clipping
    bool skipped;         // the norm is not finite, and nothing was changed
} StepOutcome;

typedef struct Trainer Trainer;

// Refuses a plan that cannot fit, and on a GPU first checks the kernels that it will use. The
// caller then sets the model's weights.
Status trainer_create(Backend *backend, const TrainingPlan *plan, BatchSource source,
                      Trainer **trainer);
void trainer_destroy(Trainer *trainer); // accepts NULL

// Takes a step, counted from 0, and waits for it. While the device works, the batch of the next
// step is fetched and uploaded.
Status trainer_step(Trainer *trainer, int64_t step, double lr, StepOutcome *outcome);

// Between steps the model may be used for anything, other batches included; ask for it each time.
Model *trainer_lend_model(Trainer *trainer);

Optimizer *trainer_optimizer(const Trainer *trainer);
