// Kernels that put the documents of an attention operation into the slots of cuDNN's ragged batch
// (cudnn/sdpa.h). They run on the device because a step's graph is replayed with other documents.
//
// A query that does not see itself is cuDNN's causal attention with a shift: the slot has the
// document's queries but the first, and its keys but the last. A single token then needs no slot.
#pragma once

#include "cuda/attention/attention.h"
#include "cuda/cudnn/sdpa.h"

#ifdef __cplusplus
extern "C" {
#endif

// Gives the slots to the documents in order, and writes all of `memory` but its tensors and its
// workspace. `*served_sequences` becomes the number of sequences before the first document that
// is left over.
void slots_fill(const AttentionForward *op, const SdpaShape *shape, const SdpaMemory *memory,
                int32_t *served_sequences, cudaStream_t stream);

// After a shift, writes the zeros that belong in the rows which no slot has.
void slots_zero_gaps(const AttentionForward *op, const SdpaShape *shape, const SdpaMemory *memory,
                     cudaStream_t stream);

#ifdef __cplusplus
}
#endif
