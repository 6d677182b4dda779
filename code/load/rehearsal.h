// What running a saved model over a page, a layer at a time, shows about it. Each result is kept in
// the cache (store/memo.h) under the model's content, the device and the page.
#pragma once

#include "load/page.h"
#include "load/saved_model.h"

// Start from the first two. The back end serves no other model meanwhile.
typedef struct {
    SavedModel *saved;
    Backend *backend;
    uint64_t key; // of the model and the device; 0 until it is needed
} Rehearsal;

// A full page, and its fp32 logits once they have been needed. Its owner frees those.
typedef struct {
    Page page;
    float *reference;
} Passage;

// Gives the model its outliers, unless it has them. They are measured on the built-in prose, so
// that no result depends on any other part of the user's text.
Status rehearsal_find_outliers(Rehearsal *rehearsal);

// The KL divergence from fp32; infinite if the logits are not finite. `choice` has no automatic
// matmul, attention or rotation.
Status rehearsal_kl(Rehearsal *rehearsal, Passage *passage, const PrecisionChoice *choice,
                    double *kl);
