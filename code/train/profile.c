#include "train/profile.h"

#include "base/clock.h"
#include "base/memory.h"

#include <inttypes.h>
#include <stdio.h>

enum { MOST_KERNELS = 128 };

struct Profile {
    BackendOps timed; // first, so that the back end's `ops` leads back here
    const BackendOps *plain;
    Backend *backend;
    KernelTime running;
    double started;
    KernelTime kernels[MOST_KERNELS];
    int64_t count;
};

static void wait_for_device(Profile *profile) {
    // A fault is kept, and the step's own download reports it.
    (void)profile->plain->download(profile->backend, NULL, NULL, 0);
}

// The plain table stays in place until `end`, so an operation that uses others counts once.
static Profile *begin(Backend *backend, const char *name) {
    Profile *profile = (Profile *)backend->ops;
    backend->ops = profile->plain;
    profile->running = (KernelTime){0};
    snprintf(profile->running.name, sizeof profile->running.name, "%s", name);
    wait_for_device(profile);
    profile->started = clock_seconds();
    return profile;
}

static void end(Profile *profile) {
    wait_for_device(profile);
    const double seconds = clock_seconds() - profile->started;
    profile->backend->ops = &profile->timed;
    KernelTime *kernel = profile->kernels;
    while (kernel < profile->kernels + profile->count &&
           strcmp(kernel->name, profile->running.name) != 0) {
        kernel++;
    }
    if (kernel == profile->kernels + MOST_KERNELS) {
        return;
    }
    profile->count += kernel == profile->kernels + profile->count;
    memcpy(kernel->name, profile->running.name, sizeof kernel->name);
    kernel->calls++;
    kernel->seconds += seconds;
    kernel->operations += profile->running.operations;
}

static Profile *begin_linear(Backend *backend, const char *name, const Weight *weight,
                             int64_t tokens, int products) {
    const Tensor *matrix = &weight->master;
    char shaped[64];
    snprintf(shaped, sizeof shaped, "%s %" PRId64 "x%" PRId64, name, matrix->rows, matrix->cols);
    Profile *profile = begin(backend, shaped);
    profile->running.operations =
        2.0 * products * (double)tokens * (double)(matrix->rows * matrix->cols);
    return profile;
}

// Counts the pairs that the window allows, and no product that is only a recomputation.
static Profile *begin_attention(Backend *backend, const char *name, const AttentionShape *shape,
                                int products) {
    int64_t pairs = 0;
    for (int64_t query = 0; query < shape->length; query++) {
        const KeyRange keys = attention_visible(shape, shape->past + query, 0);
        pairs += keys.end - keys.first;
    }
    char shaped[64];
    snprintf(shaped, sizeof shaped, "%s w%" PRId64, name, shape->window);
    Profile *profile = begin(backend, shaped);
    profile->running.operations = 2.0 * products * (double)pairs *
                                  (double)(shape->sequences * shape->heads * shape->head_width);
    return profile;
}

static Tensor time_linear_forward(Backend *backend, const LinearForward *op) {
    Profile *profile = begin_linear(backend, "linear_forward", op->weight, op->x.rows, 1);
    const Tensor product = backend->ops->linear_forward(backend, op);
    end(profile);
    return product;
}

static Tensor time_linear_backward(Backend *backend, const LinearBackward *op) {
    const int products = op->dw.data != NULL ? 2 : 1;
    Profile *profile = begin_linear(backend, "linear_backward", op->weight, op->x.rows, products);
    const Tensor product = backend->ops->linear_backward(backend, op);
    end(profile);
    return product;
}

static void time_attention_forward(Backend *backend, const AttentionForward *op) {
    Profile *profile = begin_attention(backend, "attention_forward", &op->shape, 2);
    backend->ops->attention_forward(backend, op);
    end(profile);
}

static void time_attention_backward(Backend *backend, const AttentionBackward *op) {
    Profile *profile = begin_attention(backend, "attention_backward", &op->forward.shape, 4);
    backend->ops->attention_backward(backend, op);
    end(profile);
}

static void time_copy(Backend *backend, const Tensor *from, const Tensor *to) {
    Profile *profile = begin(backend, "copy");
    backend->ops->copy(backend, from, to);
    end(profile);
}

static void time_zero(Backend *backend, void *memory, size_t bytes) {
    Profile *profile = begin(backend, "zero");
    backend->ops->zero(backend, memory, bytes);
    end(profile);
}

static void repeat_plainly(Backend *backend, Enqueue *enqueue, void *context) {
    (void)backend;
    enqueue(context);
}

// The operations that take one argument and need no more said about them.
#define SIMPLE_OPERATIONS(X)                                                                       \
    X(gather, Gather)                                                                              \
    X(scatter, Scatter)                                                                            \
    X(norm_forward, NormForward)                                                                   \
    X(norm_backward, NormBackward)                                                                 \
    X(heads_forward, HeadsForward)                                                                 \
    X(heads_backward, HeadsBackward)                                                               \
    X(combine_forward, CombineForward)                                                             \
    X(combine_backward, CombineBackward)                                                           \
    X(activation_forward, ActivationForward)                                                       \
    X(activation_backward, ActivationBackward)                                                     \
    X(cross_entropy, CrossEntropy)                                                                 \
    X(pack_weight, Weight)                                                                         \
    X(measure_gradient, MeasureGradient)                                                           \
    X(clip, Clip)                                                                                  \
    X(update, Update)

#define DEFINE_TIMER(name, Argument)                                                               \
    static void time_##name(Backend *backend, const Argument *op) {                                \
        Profile *profile = begin(backend, #name);                                                  \
        backend->ops->name(backend, op);                                                           \
        end(profile);                                                                              \
    }
SIMPLE_OPERATIONS(DEFINE_TIMER)

Status profile_attach(Backend *backend, Profile **profile) {
    TRY(ALLOCATE(profile, 1));
    (*profile)->backend = backend;
    (*profile)->plain = backend->ops;
    BackendOps *timed = &(*profile)->timed;
    *timed = *backend->ops;
    timed->repeat = repeat_plainly;
    timed->zero = time_zero;
    timed->copy = time_copy;
    timed->linear_forward = time_linear_forward;
    timed->linear_backward = time_linear_backward;
    timed->attention_forward = time_attention_forward;
    timed->attention_backward = time_attention_backward;
#define USE_TIMER(name, Argument) timed->name = time_##name;
    SIMPLE_OPERATIONS(USE_TIMER)
    backend->ops = timed;
    return STATUS_OK;
}

void profile_detach(Profile *profile) {
    if (profile != NULL) {
        profile->backend->ops = profile->plain;
        free(profile);
    }
}

static int slowest_first(const void *a, const void *b) {
    const double left = ((const KernelTime *)a)->seconds;
    const double right = ((const KernelTime *)b)->seconds;
    return (left < right) - (left > right);
}

const KernelTime *profile_kernels(Profile *profile, int64_t *count) {
    qsort(profile->kernels, (size_t)profile->count, sizeof *profile->kernels, slowest_first);
    *count = profile->count;
    return profile->kernels;
}
