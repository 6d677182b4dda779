// The seam between the models and the devices: one table of coarse, fused operations.
//
// Operations only enqueue, run in order, and allocate nothing. They cannot fail on valid arguments;
// a device's own fault is kept, and returned by the next `download`. Their sums run in a fixed
// order whatever the number of threads, and no token's output depends on a later token.
#pragma once

#include "ops/attention.h"
#include "ops/linear.h"
#include "ops/recurrence.h"
#include "ops/rows.h"
#include "ops/step.h"
#include "ops/traffic.h"

typedef struct Backend Backend;

enum { FINE_TASKS = 128 }; // enough to keep 64 cores busy

// The largest work that a back end will be given, from which it sizes its scratch memory.
typedef struct {
    const Weight *weights; // every one; no pointer in them is read
    int64_t weight_count;
    AttentionShape attention; // the most sequences, length, past and window; no heads if unused
    int64_t tokens;           // the most rows of a row operation, optimizer operations aside
    int64_t widest_row;       // the most columns of any tensor
    bool backward;
    RecurrenceShape recurrence; // the most sequences; no width if unused
    bool converts_attention;    // attention's tensors are in another format than its arithmetic
} Workload;

// Enqueues operations.
typedef void Enqueue(void *context);

typedef struct {
    void (*close)(Backend *backend);

    // Refuses formats that the device lacks, and lists the ones that it has.
    Status (*check_precision)(const Backend *backend, const Precision *precision);

    // Whether a matmul's format has multipliers of its own. Otherwise it is rounded in software and
    // multiplied in a wider one, which gives the right numbers and no speed.
    bool (*is_native)(const Backend *backend, Format matmul);

    // Optional: gives up the fast attention kernels for plain ones. False if they were not in use.
    bool (*use_plain_attention)(Backend *backend);

    // Optional: compares each outside library that a workload would use with the back end's own
    // kernels, at the workload's shapes. One that is wrong or missing is given up, with one line in
    // the log. This takes less memory than the workload will, and replaces any that is bound.
    Status (*check_libraries)(Backend *backend, const Workload *workload);

    // Measures how many operations a second the multipliers do in a recipe's arithmetic, counting a
    // multiply-add as two, when they never wait for memory. Takes a fraction of a second.
    Status (*measure_peak)(Backend *backend, const Recipe *recipe, double *rate);

    // Optional: the time spent so far in loops of at least FINE_TASKS tasks.
    double (*fine_seconds)(const Backend *backend);

    // Optional: all so far. A round that `repeat` replays is not counted again.
    Traffic (*traffic)(const Backend *backend);

    // Memory comes zeroed and aligned to ARENA_ALIGNMENT.
    size_t (*free_bytes)(const Backend *backend);
    Status (*allocate)(Backend *backend, size_t bytes, void **memory);
    void (*release)(Backend *backend, void *memory, size_t bytes);

    // `upload` is ordered like an operation, but is done with `host` when it returns. `download`
    // waits for all earlier work; with no bytes that is all it does.
    void (*upload)(Backend *backend, void *memory, const void *host, size_t bytes);
    Status (*download)(Backend *backend, void *host, const void *memory, size_t bytes);
    void (*zero)(Backend *backend, void *memory, size_t bytes);

    // The caller allocates scratch_bytes() and binds them before the first operation. A back end
    // serves one workload at a time: binding another replaces it, and ends any `repeat`.
    size_t (*packed_bytes)(const Backend *backend, const Weight *weight);
    size_t (*scratch_bytes)(const Backend *backend, const Workload *workload);
    Status (*bind_scratch)(Backend *backend, const Workload *workload, void *memory);

    // Runs `enqueue`, which makes the same calls every time and neither uploads nor downloads. A
    // back end may record them once, and replay them while `enqueue` and `context` stay the same.
    void (*repeat)(Backend *backend, Enqueue *enqueue, void *context);

    void (*copy)(Backend *backend, const Tensor *from, const Tensor *to); // converting the format
    void (*gather)(Backend *backend, const Gather *op);
    void (*scatter)(Backend *backend, const Scatter *op);
    void (*norm_forward)(Backend *backend, const NormForward *op);
    void (*norm_backward)(Backend *backend, const NormBackward *op);
    void (*layer_norm_forward)(Backend *backend, const NormForward *op);
    void (*layer_norm_backward)(Backend *backend, const NormBackward *op);
    void (*heads_forward)(Backend *backend, const HeadsForward *op);
    void (*heads_backward)(Backend *backend, const HeadsBackward *op);
    void (*combine_forward)(Backend *backend, const CombineForward *op);
    void (*combine_backward)(Backend *backend, const CombineBackward *op);
    void (*activation_forward)(Backend *backend, const ActivationForward *op);
    void (*activation_backward)(Backend *backend, const ActivationBackward *op);
    void (*silu_forward)(Backend *backend, const SiluForward *op);
    void (*silu_backward)(Backend *backend, const SiluBackward *op);
    void (*cross_entropy)(Backend *backend, const CrossEntropy *op);

    void (*pack_weight)(Backend *backend, const Weight *weight); // whenever its master changes
    Tensor (*linear_forward)(Backend *backend, const LinearForward *op);   // returns Y
    Tensor (*linear_backward)(Backend *backend, const LinearBackward *op); // returns dX

    // Optional: where the peaks of the next dY should be noted, given the weight and X of its
    // linear_backward, which must have a dW. They are absent if the recipe has no use for them.
    Peaks (*expect_gradient)(Backend *backend, const Weight *weight, const Tensor *x);

    void (*attention_forward)(Backend *backend, const AttentionForward *op);
    void (*attention_backward)(Backend *backend, const AttentionBackward *op);

    void (*recurrence_forward)(Backend *backend, const RecurrenceForward *op);
    void (*recurrence_backward)(Backend *backend, const RecurrenceBackward *op);

    void (*measure_gradient)(Backend *backend, const MeasureGradient *op);
    void (*clip)(Backend *backend, const Clip *op);
    void (*update)(Backend *backend, const Update *op);
} BackendOps;

// A back end's own state begins with this.
struct Backend {
    const BackendOps *ops;
    char description[256]; // such as "cpu (avx2, 8 threads)"
    char arithmetic[256];  // the part of that on which results depend, such as "avx2"
    bool is_gpu;
    Format default_matmul, default_attention; // the fastest safe formats on this device
    size_t logit_bytes;                       // how much memory one chunk of logits should take
    size_t card_bytes;                        // all of a GPU's memory, free or not
    int64_t logit_tokens;                     // and the most tokens that it should have
};

// precision_resolve with the device's defaults, which are also written into `choice` so that a run
// keeps them. Refuses what the device cannot run.
Status backend_resolve_precision(const Backend *backend, PrecisionChoice *choice,
                                 Precision *precision);

static inline void backend_close(Backend *backend) {
    if (backend != NULL) {
        backend->ops->close(backend);
    }
}
