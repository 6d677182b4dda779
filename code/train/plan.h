// What a training step will be on a device, and what it costs, before anything is allocated.
#pragma once

#include "train/dropout.h"
#include "train/settings.h"

typedef struct {
    ModelPlan model;
    OptimizerSettings optimizer;
    Dropout dropout;
    uint64_t seed;
    int64_t parameters; // frozen ones included
    int64_t trained_parameters;
    int64_t matmul_parameters; // those beside the input embedding
    size_t bytes;              // of the device's memory
} TrainingPlan;

// Also writes into `settings` the shape, the formats and the rates that were left to the program.
Status plan_training(const Backend *backend, const ModelShape *shape, Settings *settings,
                     TrainingPlan *plan);

// Refuses a plan that needs more memory than is free, and names settings with which it would fit.
Status plan_check_fit(const Backend *backend, const TrainingPlan *plan);

// Says which model runs on which device, and in which formats.
void log_model(const Backend *backend, const ModelPlan *plan, int64_t parameters);
