// What `auto` means in [precision] for a model that has been trained already, and so may have
// outliers that defeat a narrow format.
#pragma once

#include "train/page.h"
#include "train/saved_model.h"

// Whether int8 rotates for this model, if `choice` leaves that open.
bool safe_formats_rotate(const SavedModel *saved, const PrecisionChoice *choice);

// Writes the matmul, the attention and the rotation into `choice`, and gives the model its outliers
// if those need them. An automatic matmul is the fastest format whose KL divergence is safe on
// `page`, or on the built-in prose unless that is full. Says what it found. The back end serves no
// other model meanwhile.
Status safe_formats_choose(SavedModel *saved, Backend *backend, const Page *page,
                           PrecisionChoice *choice);

// Writes the first formats that safe_formats_choose would try, and runs nothing.
Status safe_formats_assume(const SavedModel *saved, const Backend *backend,
                           PrecisionChoice *choice);
