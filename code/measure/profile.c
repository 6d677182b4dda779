#include "measure/profile.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/size.h"
#include "measure/kernel_timing.h"

#include <inttypes.h>
#include <stdio.h>

enum { MOST_KERNELS = 128 };

struct Profile {
    BackendOps timed; // first, so that the back end's `ops` leads back here
    const BackendOps *plain;
    Backend *backend;
    KernelTime running;
    double started, fine_before;
    KernelTime kernels[MOST_KERNELS];
    int64_t count;
};

static void wait_for_device(Profile *profile) {
    // A fault is kept, and the step's own download reports it.
    (void)profile->plain->download(profile->backend, NULL, NULL, 0);
}

static double fine_seconds(const Profile *profile) {
    return profile->plain->fine_seconds != NULL ? profile->plain->fine_seconds(profile->backend)
                                                : 0;
}

// The plain table stays in place until `end`, so an operation that uses others counts once.
static Profile *begin(Backend *backend, const char *name) {
    Profile *profile = (Profile *)backend->ops;
    backend->ops = profile->plain;
    profile->running = (KernelTime){0};
    snprintf(profile->running.name, sizeof profile->running.name, "%s", name);
    wait_for_device(profile);
    profile->fine_before = fine_seconds(profile);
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
    kernel->fine_seconds += fine_seconds(profile) - profile->fine_before;
    kernel->operations += profile->running.operations;
    kernel->bytes += profile->running.bytes;
}

static double bytes_of(const Tensor *tensors, int64_t count) {
    double bytes = 0;
    for (const Tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        bytes += tensor_bytes(*tensor);
    }
    return bytes;
}

// The traffic of an operation that passes once over each tensor named, which may be absent.
#define BYTES(...) bytes_of((Tensor[]){__VA_ARGS__}, COUNT_OF(((Tensor[]){__VA_ARGS__})))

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

static Profile *begin_attention(Backend *backend, const char *name, const AttentionShape *shape,
                                int times_forward) {
    const double operations = times_forward * attention_operations(shape);
    char shaped[64];
    snprintf(shaped, sizeof shaped, "%s w%" PRId64, name, shape->window);
    Profile *profile = begin(backend, shaped);
    profile->running.operations = operations;
    return profile;
}

static Tensor time_linear_forward(Backend *backend, const LinearForward *op) {
    Profile *profile = begin_linear(backend, "linear_forward", op->weight, op->x.rows, 1);
    const Tensor product = backend->ops->linear_forward(backend, op);
    end(profile);
    return product;
}

static Tensor time_linear_backward(Backend *backend, const LinearBackward *op) {
    const int products = (op->dx.data != NULL) + (op->dw.data != NULL);
    Profile *profile = begin_linear(backend, "linear_backward", op->weight, op->x.rows, products);
    const Tensor product = backend->ops->linear_backward(backend, op);
    end(profile);
    return product;
}

static void time_attention_forward(Backend *backend, const AttentionForward *op) {
    Profile *profile = begin_attention(backend, "attention_forward", &op->shape, 1);
    backend->ops->attention_forward(backend, op);
    end(profile);
}

static void time_attention_backward(Backend *backend, const AttentionBackward *op) {
    Profile *profile = begin_attention(backend, "attention_backward", &op->forward.shape, 2);
    backend->ops->attention_backward(backend, op);
    end(profile);
}

static Profile *begin_recurrence(Backend *backend, const char *name, const RecurrenceForward *op) {
    return begin_linear(backend, name, op->weight, op->sums.rows, 1);
}

static void time_recurrence_forward(Backend *backend, const RecurrenceForward *op) {
    Profile *profile = begin_recurrence(backend, "recurrence_forward", op);
    backend->ops->recurrence_forward(backend, op);
    end(profile);
}

static void time_recurrence_backward(Backend *backend, const RecurrenceBackward *op) {
    Profile *profile = begin_recurrence(backend, "recurrence_backward", &op->forward);
    backend->ops->recurrence_backward(backend, op);
    end(profile);
}

static void time_copy(Backend *backend, const Tensor *from, const Tensor *to) {
    Profile *profile = begin(backend, "copy");
    profile->running.bytes = BYTES(*from, *to);
    backend->ops->copy(backend, from, to);
    end(profile);
}

static void time_zero(Backend *backend, void *memory, size_t bytes) {
    Profile *profile = begin(backend, "zero");
    profile->running.bytes = (double)bytes;
    backend->ops->zero(backend, memory, bytes);
    end(profile);
}

static void repeat_plainly(Backend *backend, Enqueue *enqueue, void *context) {
    (void)backend;
    enqueue(context);
}

// The operations that take one argument, with the bytes that each must read and write. A tensor
// that is changed in place is named twice.
#define SIMPLE_OPERATIONS(X)                                                                       \
    X(gather, Gather, BYTES(op->addend, op->out, op->out))                                         \
    X(scatter, Scatter, BYTES(op->rows, op->rows, op->rows))                                       \
    X(norm_forward, NormForward, BYTES(op->x, op->addend, op->sum, op->out))                       \
    X(norm_backward, NormBackward,                                                                 \
      BYTES(op->x, op->product, op->dx) + op->accumulate * BYTES(op->dx))                          \
    X(layer_norm_forward, NormForward, BYTES(op->x, op->addend, op->sum, op->out))                 \
    X(layer_norm_backward, NormBackward,                                                           \
      BYTES(op->x, op->product, op->dx) + op->accumulate * BYTES(op->dx))                          \
    X(heads_forward, HeadsForward, BYTES(op->product, op->out))                                    \
    X(heads_backward, HeadsBackward, BYTES(op->out, op->gradient, op->gradient))                   \
    X(combine_forward, CombineForward, BYTES(op->gate, op->attended, op->out))                     \
    X(combine_backward, CombineBackward,                                                           \
      BYTES(op->gate, op->attended, op->product, op->d_gate, op->d_attended))                      \
    X(activation_forward, ActivationForward, BYTES(op->product, op->hidden, op->out))              \
    X(activation_backward, ActivationBackward, BYTES(op->hidden, op->product, op->gradient))       \
    X(silu_forward, SiluForward, BYTES(op->product, op->hidden, op->out))                          \
    X(silu_backward, SiluBackward, BYTES(op->x, op->product, op->dx))                              \
    X(cross_entropy, CrossEntropy, BYTES(op->product, op->out))                                    \
    X(pack_weight, Weight, BYTES(op->master) + (double)backend->ops->packed_bytes(backend, op))    \
    X(measure_gradient, MeasureGradient, BYTES(op->gradient))                                      \
    X(clip, Clip, 0)                                                                               \
    X(update, Update, BYTES(op->gradient) + 2 * BYTES(op->weight, op->first, op->second))

#define DEFINE_TIMER(name, Argument, traffic)                                                      \
    static void time_##name(Backend *backend, const Argument *op) {                                \
        Profile *profile = begin(backend, #name);                                                  \
        backend->ops->name(backend, op);                                                           \
        profile->running.bytes = (traffic);                                                        \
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
    timed->recurrence_forward = time_recurrence_forward;
    timed->recurrence_backward = time_recurrence_backward;
#define USE_TIMER(name, Argument, traffic) timed->name = time_##name;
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
