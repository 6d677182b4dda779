// One forward pass of a model of which only one layer is in memory at a time. It tries a format, or
// measures the model, before the whole is placed on a device.
#pragma once

#include "gpt/model.h"

// Everything is borrowed. The back end serves no other model meanwhile.
typedef struct {
    Backend *backend;
    ModelShape shape;
    ParameterSource source;
    Batch batch; // needs only its tokens
} Layerwise;

// `logits` is [tokens, vocab]. `outliers` are as in a ModelPlan.
Status layerwise_logits(const Layerwise *run, const Precision *precision, const Outliers *outliers,
                        float *logits);

// For each matmul, the input channels that have the largest mean fourth power in fp32.
Status layerwise_outliers(const Layerwise *run, Outliers *outliers);
