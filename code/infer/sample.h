// Chooses the next token from logits.
#pragma once

#include "base/error.h"

#include <stdint.h>

// The temperature applies first, then top_k, then top_p over what is left.
typedef struct {
    double temperature; // 0 always takes the likeliest token
    int64_t top_k;      // keep this many of the likeliest; 0 for all
    double top_p;       // keep the fewest of the likeliest that have this much probability
} Sampling;

typedef struct {
    double weight;
    int32_t id;
} Candidate;

// `draw` is uniform in [0, 1), and `scratch` is [count]. Fails if a logit is not finite.
Status sample_token(const Sampling *sampling, const float *logits, int64_t count, double draw,
                    Candidate *scratch, int32_t *id);
