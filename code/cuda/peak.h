// A GPU's peak, as the best rate of ever larger cuBLASLt matmuls. A loop of our own mma.sync would
// understate it, since on Hopper and later only other instructions keep the tensor cores busy.
#pragma once

#include "ops/backend.h"

Status cuda_measure_peak(Backend *backend, const Recipe *recipe, double *rate);
