// A model's outlier channels as JSON: an object from the name of each matmul's first weight to the
// list of its channels.
#pragma once

#include "gpt/plan.h"

#include <jansson.h>

// `outliers` is as in a ModelPlan. The caller releases the object even if this fails.
Status outliers_to_json(const ParameterList *parameters, const Outliers *outliers, json_t **object);

// Refuses a missing matmul, and channels that repeat out of turn or that the matmul lacks.
Status outliers_from_json(const ParameterList *parameters, const json_t *object,
                          Outliers *outliers);
