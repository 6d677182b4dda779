// A run's samples: what the model writes at each evaluation, as run.sample_tokens asks.
#pragma once

#include "run/run.h"

// Refuses samples that could not be made. The run's data must be open.
Status sample_text_check(const Run *run);

// Shows a new run's first example, if its data is examples, with the part that is learnt marked.
Status sample_text_show_example(const Run *run);

// If the step is due for an evaluation, or is the `last`, shows a sample and records it. This
// changes nothing that training depends on.
Status sample_text_if_due(Run *run, bool last);
