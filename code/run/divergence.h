// Tells weights that have blown up from a bad batch, or from a spike that passes.
#pragma once

#include "run/run.h"

// Whether a loss is not finite, or far worse than the run's first. doc/reliability.md has the
// limits.
bool loss_is_diverged(const Run *run, double loss);

// The loss of the weights as they are, on the next training batch or, while it is diverged, on a
// few after that. All ranks call this.
Status divergence_probe(Run *run, double *loss);

// Fails, with what went wrong and how to go on. `saved_step` is that of the latest checkpoint.
Status divergence_explain(Run *run, double loss, int64_t saved_step);
