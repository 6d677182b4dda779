#include "infer/sample.h"

#include "base/size.h"

#include <math.h>
#include <stdlib.h>

// Ties go to the lower id, so that the order is the same with any qsort.
static int likeliest_first(const void *a, const void *b) {
    const Candidate *left = a;
    const Candidate *right = b;
    if (left->weight != right->weight) {
        return left->weight > right->weight ? -1 : 1;
    }
    return left->id - right->id;
}

static double total_weight(const Candidate *candidates, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; i++) {
        total += candidates[i].weight;
    }
    return total;
}

// The fewest candidates, from the first on, whose weights add up to more than `weight`; or all.
static int64_t count_to_pass(const Candidate *candidates, int64_t count, double weight) {
    double sum = candidates[0].weight;
    int64_t taken = 1;
    while (taken < count && sum <= weight) {
        sum += candidates[taken++].weight;
    }
    return taken;
}

Status sample_token(const Sampling *sampling, const float *logits, int64_t count, double draw,
                    Candidate *scratch, int32_t *id) {
    *id = 0;
    for (int32_t i = 0; i < count; i++) {
        if (!isfinite(logits[i])) {
            return FAILED("the model's output is not finite; try precision.matmul=fp32");
        }
        *id = logits[i] > logits[*id] ? i : *id;
    }
    if (sampling->temperature == 0) {
        return STATUS_OK;
    }
    for (int32_t i = 0; i < count; i++) {
        scratch[i] = (Candidate){exp(((double)logits[i] - logits[*id]) / sampling->temperature), i};
    }
    if (sampling->top_k > 0 || sampling->top_p < 1) {
        qsort(scratch, (size_t)count, sizeof *scratch, likeliest_first);
        count = sampling->top_k > 0 ? min_i64(sampling->top_k, count) : count;
        count = count_to_pass(scratch, count, sampling->top_p * total_weight(scratch, count));
    }
    *id = scratch[count_to_pass(scratch, count, draw * total_weight(scratch, count)) - 1].id;
    return STATUS_OK;
}
