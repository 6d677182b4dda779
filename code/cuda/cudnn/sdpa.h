// cuDNN's scaled dot-product attention (SDPA): causal, deterministic, and over a ragged batch. Each
// *slot* of the batch holds one document, or is empty. Query i of a slot sees its keys 0 to i.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "base/error.h"
#include "num/format.h"

// Each has a row for a token, with its heads side by side. The forward pass has those before D_OUT.
typedef enum {
    SDPA_Q,
    SDPA_K,
    SDPA_V,
    SDPA_OUT,
    SDPA_LOG_SUMS, // fp32, one for a head
    SDPA_D_OUT,
    SDPA_DQ,
    SDPA_DK,
    SDPA_DV,
    SDPA_TENSORS,
} SdpaTensor;

typedef struct {
    int64_t slots;
    int64_t length; // the most tokens in a slot; at least 2
    int64_t heads, kv_heads, width;
    int64_t strides[SDPA_TENSORS]; // of rows, in elements; 16-bit rows start on 16 bytes
    Format format;                 // bf16 or fp16
    float scale;
    bool null_slot; // the forward pass has one more key, with score 0 and value 0
    bool backward;
} SdpaShape;

// All of it is on the device, and starts on 16 bytes. Rows outside every slot are left alone.
typedef struct {
    void *tensors[SDPA_TENSORS];
    int64_t *offsets[SDPA_TENSORS]; // [slots + 1]: where each slot begins, in elements; the end
    int32_t *lengths;               // [slots]: its queries, and as many keys; empty slots come last
    float *null_scores;             // [heads]: zeros
    void *workspace;
} SdpaMemory;

typedef struct Sdpa Sdpa;
typedef struct SdpaPlan SdpaPlan;

NUM_INLINE int sdpa_tensor_count(const SdpaShape *shape) {
    return shape->backward ? SDPA_TENSORS : SDPA_D_OUT;
}

NUM_INLINE bool sdpa_is_of_keys(SdpaTensor which) {
    return which == SDPA_K || which == SDPA_V || which == SDPA_DK || which == SDPA_DV;
}

NUM_INLINE int64_t sdpa_heads(const SdpaShape *shape, SdpaTensor which) {
    return sdpa_is_of_keys(which) ? shape->kv_heads : shape->heads;
}

NUM_INLINE int64_t sdpa_width(const SdpaShape *shape, SdpaTensor which) {
    return which == SDPA_LOG_SUMS ? 1 : shape->width;
}

// Loads cuDNN, and gives its version, such as 91900 for 9.19.0. It needs no GPU.
Status sdpa_load(int *version);

// After sdpa_load, on the thread's device, which has that compute capability.
Status sdpa_open(cudaStream_t stream, int capability, Sdpa **sdpa);

// Frees the plans too, so their work must be over, and any graph that captured it destroyed.
void sdpa_close(Sdpa *sdpa);

// Compiles kernels, which takes about a second. Not during a capture.
Status sdpa_plan(Sdpa *sdpa, const SdpaShape *shape, const SdpaPlan **plan,
                 size_t *workspace_bytes);

// Only enqueues, so a graph can capture it.
Status sdpa_run(Sdpa *sdpa, const SdpaPlan *plan, const SdpaMemory *memory);

#ifdef __cplusplus
}
#endif
