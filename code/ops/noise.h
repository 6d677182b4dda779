// Operands for timing. Zeros would draw less power, and run at a higher clock.
#pragma once

#include "ops/backend.h"

// Fills a tensor and its row scales with random values, which repeat after a megabyte.
Status tensor_fill_noise(Backend *backend, const Tensor *tensor);
