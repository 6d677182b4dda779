#include "cuda/peak.h"

#include "base/clock.h"
#include "cuda/state.h"
#include "ops/arena_block.h"
#include "ops/noise.h"

// Of the square product. Its sums are twice as long, so that writing it takes little of the time.
enum { SMALLEST_SIDE = 32, LARGEST_SIDE = 8192 };

static const double ROUND_SECONDS = 0.02; // of calls without a wait between them
static const double SLOW_SECONDS = 0.004; // a product that takes this long is large enough

static Format product_format(Format operands) {
    if (operands == FORMAT_INT8) {
        return FORMAT_INT32;
    }
    return format_is_scaled(operands) ? FORMAT_BF16 : operands;
}

static Matmul take_matmul(Arena *arena, const Recipe *recipe, int64_t side) {
    Matmul matmul = {.alpha = 1, .fp16_sums = recipe->fp16_sums};
    matmul.left = tensor_take(arena, recipe->matmul, side, 2 * side);
    matmul.right = tensor_take(arena, recipe->matmul, side, 2 * side);
    matmul.out = tensor_take(arena, product_format(recipe->matmul), side, side);
    return matmul;
}

// The best of ever longer rounds, since whatever else the machine does can only slow one. The first
// makes the plan and loads the kernel.
static Status time_matmul(CudaBackend *cuda, const Matmul *matmul, double *seconds) {
    TRY(tensor_fill_noise(&cuda->base, &matmul->left));
    TRY(tensor_fill_noise(&cuda->base, &matmul->right));
    *seconds = INFINITY;
    for (int calls = 1;; calls *= 2) {
        const double start = clock_seconds();
        for (int i = 0; i < calls; i++) {
            multiplier_run(cuda->multiplier, matmul);
        }
        TRY(queue_wait(&cuda->queue));
        const double taken = clock_seconds() - start;
        *seconds = fmin(*seconds, taken / calls);
        if (calls > 1 && taken >= ROUND_SECONDS) {
            return STATUS_OK;
        }
    }
}

Status cuda_measure_peak(Backend *backend, const Recipe *recipe, double *rate) {
    *rate = 0;
    double seconds = 0;
    for (int64_t side = SMALLEST_SIDE; side <= LARGEST_SIDE && seconds < SLOW_SECONDS; side *= 2) {
        Arena arena = {0};
        take_matmul(&arena, recipe, side);
        if (side > SMALLEST_SIDE && arena.used > backend->ops->free_bytes(backend)) {
            break;
        }
        TRY(arena_allocate(backend, arena.used, &arena));
        const Matmul matmul = take_matmul(&arena, recipe, side);
        const Status status = time_matmul(as_cuda(backend), &matmul, &seconds);
        arena_release(backend, &arena);
        TRY(status);
        *rate = fmax(*rate, 2 * (double)(side * side * matmul.left.cols) / seconds);
    }
    return STATUS_OK;
}
