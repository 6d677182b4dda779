// Compares cuDNN's attention with octet's own kernels at a workload's shape, and with itself.
#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/size.h"
#include "cuda/state.h"

#include <float.h>
#include <stdio.h>
#include <string.h>

// The standard deviation of the scores. A few keys then matter to each query, and a lost one shows.
#define SCORE_SPREAD 1.5

// On its way to dK a term is rounded to the format twice by octet: as dS, and in the sum. cuDNN may
// also round P, and each head's part of the sum.
enum { MOST_ROUNDINGS = 6 };

typedef enum { OUT, LOG_SUMS, GRADIENTS, RESULT_KINDS } ResultKind;

typedef struct {
    Tensor of[RESULT_KINDS]; // a forward workload has no gradients
} Results;

typedef struct {
    CudaBackend *cuda;
    const Workload *workload;
    const AttentionShape *shape;
    Tensor heads, d_out; // Q, K and V lie side by side, as in a model; so do their gradients
    int32_t *starts;
    Results results[2];
    CudnnScratch scratch;
    CudnnAttention device;
    char *host[2]; // each has room for one sequence of any tensor
    bool rejected;
    char reason[300];
} Check;

static size_t bytes_of(const Tensor *tensor, int64_t rows) {
    return (size_t)(rows * tensor->stride * format_bytes(tensor->format));
}

static void lay_out(Check *check, Arena *arena) {
    const AttentionShape *shape = check->shape;
    const bool backward = check->workload->backward;
    const int64_t tokens = shape->sequences * shape->length;
    const int64_t out_cols = shape->heads * shape->head_width;
    const int64_t all_cols = out_cols + 2 * shape->kv_heads * shape->head_width;
    check->heads = tensor_take(arena, shape->format, tokens, all_cols);
    check->d_out = tensor_take(arena, shape->format, backward ? tokens : 0, out_cols);
    check->starts = ARENA_TAKE(arena, int32_t, tokens);
    for (int i = 0; i < 2; i++) {
        Tensor *of = check->results[i].of;
        of[OUT] = tensor_take(arena, shape->format, tokens, out_cols);
        of[LOG_SUMS] =
            tensor_of_floats(ARENA_TAKE(arena, float, tokens * shape->heads), tokens, shape->heads);
        of[GRADIENTS] = tensor_take(arena, shape->format, backward ? tokens : 0, all_cols);
    }
    const int capability = check->cuda->card.capability;
    void *own_scratch = arena_take(arena, 1, cuda_attention_scratch_bytes(shape, backward));
    check->scratch = cudnn_take_scratch(arena, capability, check->workload);
    check->device = (CudnnAttention){
        .cudnn = &check->cuda->cudnn,
        .scratch = &check->scratch,
        .own = {.stream = check->cuda->queue.stream,
                .scratch = own_scratch,
                .capability = capability,
                .plain = check->cuda->plain_attention},
    };
}

typedef struct {
    Tensor q, k, v;
} Parts;

static Parts parts_of(const AttentionShape *shape, Tensor joined) {
    const int64_t q_cols = shape->heads * shape->head_width;
    const int64_t k_cols = shape->kv_heads * shape->head_width;
    return (Parts){tensor_cols(joined, 0, q_cols), tensor_cols(joined, q_cols, k_cols),
                   tensor_cols(joined, q_cols + k_cols, k_cols)};
}

// Of the inputs, which are uniform about 0.
static double input_variance(const AttentionShape *shape) {
    return SCORE_SPREAD / (shape->scale * sqrt((double)shape->head_width));
}

static void upload_noise(const Check *check, const Tensor *tensor, uint64_t key) {
    Backend *backend = &check->cuda->base;
    const int64_t length = check->shape->length;
    const float step = (float)sqrt(3 * input_variance(check->shape)) / INT16_MAX;
    uint16_t *codes = (uint16_t *)check->host[0];
    for (int64_t row = 0; row < tensor->rows; row += length) {
        uint64_t bits = 0;
        for (int64_t i = 0; i < length * tensor->stride; i++) {
            bits = i % 4 == 0 ? random_bits(key, (uint64_t)(row * tensor->stride + i)) : bits >> 16;
            codes[i] = (uint16_t)format_from_float(tensor->format, (float)(int16_t)bits * step);
        }
        backend->ops->upload(backend, tensor_row_data(tensor, row), codes,
                             bytes_of(tensor, length));
    }
}

// Whole sequences leave slots empty. Cut ones make twice as many documents as there are slots, and
// the second and fourth of each sequence have one token and two.
static void upload_documents(const Check *check, bool cut) {
    Backend *backend = &check->cuda->base;
    const int64_t length = check->shape->length;
    const int64_t longest = ceil_div(check->heads.rows, check->scratch.largest.slots);
    int32_t *starts = (int32_t *)check->host[0];
    for (int64_t row = 0; row < check->heads.rows; row += length) {
        for (int64_t start = 0, position = 0, document = 0; start < length; document++) {
            const int64_t drawn =
                1 + (int64_t)(random_bits(0, (uint64_t)(row + start)) % (uint64_t)longest);
            const int64_t size = document == 1 ? 1 : document == 3 ? 2 : drawn;
            for (; position < (cut ? min_i64(start + size, length) : length); position++) {
                starts[position] = (int32_t)start;
            }
            start = position;
        }
        backend->ops->upload(backend, check->starts + row, starts, (size_t)length * sizeof *starts);
    }
}

// With NaN, so that it shows if cuDNN leaves a result unwritten or reads stale workspace.
static void spoil(const Check *check, void *memory, size_t bytes) {
    Queue *queue = &check->cuda->queue;
    if (bytes > 0) {
        QUEUE_CALL(queue, cudaMemsetAsync, memory, 0xff, bytes, queue->stream);
    }
}

static AttentionForward forward_op(const Check *check, const Results *results) {
    const Parts in = parts_of(check->shape, check->heads);
    return (AttentionForward){*check->shape,
                              in.q,
                              in.k,
                              in.v,
                              check->starts,
                              results->of[OUT],
                              results->of[LOG_SUMS].data};
}

static AttentionBackward backward_op(const Check *check, const Results *from, const Results *to) {
    const Parts d = parts_of(check->shape, to->of[GRADIENTS]);
    return (AttentionBackward){forward_op(check, from), check->d_out, d.q, d.k, d.v};
}

static Status run_cudnn(const Check *check, const Results *results) {
    for (const Tensor *result = results->of; result < results->of + RESULT_KINDS; result++) {
        spoil(check, result->data, bytes_of(result, result->rows));
    }
    spoil(check, check->scratch.memory.workspace, check->scratch.workspace_bytes);
    const AttentionForward forward = forward_op(check, results);
    TRY(cudnn_attend(&check->device, &forward, NULL));
    if (!check->workload->backward) {
        return STATUS_OK;
    }
    const AttentionBackward backward = backward_op(check, results, results);
    return cudnn_attend(&check->device, &forward, &backward);
}

// Both backward passes start from cuDNN's forward pass, so that they differ only in their own
// roundings.
static void run_own(const Check *check, const Results *cudnns, const Results *results) {
    const AttentionForward forward = forward_op(check, results);
    cuda_attention_forward(&check->device.own, &forward);
    if (check->workload->backward) {
        const AttentionBackward backward = backward_op(check, cudnns, results);
        cuda_attention_backward(&check->device.own, &backward);
    }
}

// Half the format's largest relative spacing.
static double rounding_error(Format format) {
    return ldexp(1, -1 - format_traits(format).mantissa_bits);
}

// The most that fp32 sums over a head's width can do to a score. It also bounds what they leave of
// dP - delta, where that should be 0, as a part of an input's norm.
static double score_error(const AttentionShape *shape) {
    const double width = (double)shape->head_width;
    return width * FLT_EPSILON * SCORE_SPREAD * sqrt(width);
}

// A head's result is a weighted sum of nearly orthogonal inputs. So an error in each weight by some
// part of itself moves the sum by that part of its norm.
static bool heads_agree(const AttentionShape *shape, Tensor own, Tensor cudnns) {
    const int64_t width = shape->head_width;
    const double floor = score_error(shape) * sqrt(input_variance(shape) * (double)width);
    const double part = MOST_ROUNDINGS * rounding_error(own.format);
    for (int64_t row = 0; row < own.rows; row++) {
        const uint16_t *ours = tensor_row_data(&own, row);
        const uint16_t *theirs = tensor_row_data(&cudnns, row);
        for (int64_t first = 0; first < own.cols; first += width) {
            float squares = 0;
            float squares_apart = 0;
            for (int64_t i = first; i < first + width; i++) {
                const float value = format_decode(own.format, ours[i]);
                const float apart = format_decode(own.format, theirs[i]) - value;
                squares += value * value;
                squares_apart += apart * apart;
            }
            if (!(sqrtf(squares_apart) <= part * sqrtf(squares) + floor)) {
                return false;
            }
        }
    }
    return true;
}

// A denominator may be summed from rounded weights.
static bool log_sums_agree(const AttentionShape *shape, Tensor own, Tensor cudnns) {
    const double tolerance = rounding_error(shape->format) + 2 * score_error(shape);
    const float *ours = own.data;
    const float *theirs = cudnns.data;
    for (int64_t i = 0; i < own.rows * own.cols; i++) {
        if (!(fabsf(theirs[i] - ours[i]) <= tolerance)) {
            return false;
        }
    }
    return true;
}

// Judges one sequence of two results on the host. It gives what is wrong, or NULL.
typedef const char *Judge(const AttentionShape *shape, ResultKind kind, Tensor a, Tensor b);

static const char *judge_closeness(const AttentionShape *shape, ResultKind kind, Tensor own,
                                   Tensor cudnns) {
    if (kind == OUT) {
        return heads_agree(shape, own, cudnns) ? NULL : "its output is wrong";
    }
    if (kind == LOG_SUMS) {
        return log_sums_agree(shape, own, cudnns) ? NULL : "its softmax statistics are wrong";
    }
    return heads_agree(shape, own, cudnns) ? NULL : "its gradients are wrong";
}

static const char *judge_bits(const AttentionShape *shape, ResultKind kind, Tensor a, Tensor b) {
    (void)shape, (void)kind;
    return memcmp(a.data, b.data, bytes_of(&a, a.rows)) == 0 ? NULL : "its results do not repeat";
}

// The library's reasons may have many lines.
static void reject(Check *check, const char *reason) {
    check->rejected = true;
    snprintf(check->reason, sizeof check->reason, "%s", reason);
    for (char *end = strchr(check->reason, '\n'); end != NULL; end = strchr(end, '\n')) {
        *end = ' ';
    }
}

static Status compare(Check *check, Judge *judge) {
    Backend *backend = &check->cuda->base;
    const int64_t length = check->shape->length;
    for (ResultKind kind = OUT; kind < RESULT_KINDS; kind++) {
        for (int64_t row = 0; row < check->results[0].of[kind].rows; row += length) {
            Tensor copies[2];
            for (int i = 0; i < 2; i++) {
                copies[i] = tensor_rows(check->results[i].of[kind], row, length);
                TRY(backend->ops->download(backend, check->host[i], copies[i].data,
                                           bytes_of(&copies[i], length)));
                copies[i].data = check->host[i];
            }
            const char *fault = judge(check->shape, kind, copies[0], copies[1]);
            if (fault != NULL) {
                reject(check, fault);
                return STATUS_OK;
            }
        }
    }
    return STATUS_OK;
}

static bool cudnn_runs(Check *check, const Results *results) {
    if (run_cudnn(check, results) != STATUS_OK) {
        reject(check, error_message());
    }
    return !check->rejected;
}

// Here and above, a Status is the device's or the host's failure. cuDNN's is a rejection.
static Status try_documents(Check *check, bool cut) {
    upload_documents(check, cut);
    if (cudnn_runs(check, &check->results[1])) {
        run_own(check, &check->results[1], &check->results[0]);
        TRY(compare(check, judge_closeness));
    }
    if (!check->rejected && cudnn_runs(check, &check->results[0])) {
        TRY(compare(check, judge_bits));
    }
    return STATUS_OK;
}

static Status run_check(Check *check) {
    const int64_t bytes = (int64_t)bytes_of(&check->heads, check->shape->length);
    TRY(ALLOCATE(&check->host[0], bytes));
    TRY(ALLOCATE(&check->host[1], bytes));
    upload_noise(check, &check->heads, 1);
    upload_noise(check, &check->d_out, 2);
    TRY(try_documents(check, false));
    return check->rejected ? STATUS_OK : try_documents(check, true);
}

static bool has_passed(const Cudnn *cudnn, const SdpaShape *shape) {
    for (int64_t i = 0; i < cudnn->checked_count; i++) {
        if (cudnn_same_shape(&cudnn->checked[i], shape)) {
            return true;
        }
    }
    return false;
}

Status cudnn_check(Backend *backend, const Workload *workload) {
    CudaBackend *cuda = as_cuda(backend);
    Cudnn *cudnn = &cuda->cudnn;
    const SdpaShape shape =
        cudnn_take_scratch(&(Arena){0}, cuda->card.capability, workload).largest;
    if (!cuda->uses[LIBRARY_ATTENTION] || shape.slots == 0 || has_passed(cudnn, &shape)) {
        return STATUS_OK;
    }
    TRY(RESERVE(&cudnn->checked, &cudnn->checked_capacity, cudnn->checked_count + 1));

    Check check = {.cuda = cuda, .workload = workload, .shape = &workload->attention};
    Arena arena = {0};
    lay_out(&check, &arena);
    const size_t bytes = arena.used;
    void *memory;
    TRY(backend->ops->allocate(backend, bytes, &memory));
    arena = (Arena){.base = memory};
    lay_out(&check, &arena);
    const Status status = run_check(&check);
    arena_reset(&arena);
    backend->ops->release(backend, memory, bytes);
    free(check.host[0]);
    free(check.host[1]);
    TRY(status);

    if (check.rejected) {
        log_line("warning: attention will be slower without cuDNN: %s", check.reason);
        cuda->uses[LIBRARY_ATTENTION] = false;
    } else {
        cudnn->checked[cudnn->checked_count++] = shape;
    }
    return STATUS_OK;
}
