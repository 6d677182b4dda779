// The softmax over a vocabulary, its loss and its gradient. A row is too long for any registers,
// so it is read twice.
#include "cuda/kernels/peaks.cuh"

#include <float.h>

// A token's logits.
template <typename Walk> class Logits {
  public:
    const int cols, target;

    MEMBER explicit Logits(const CrossEntropy &op)
        : cols((int)op.product.cols), target(op.targets[blockIdx.x]),
          product_(op.product, blockIdx.x), bias_(op.bias) {
    }

    MEMBER float of_target() const {
        const int col = target & -CHUNK;
        return value_at(target, with_bias(col, product_.load(col)));
    }

    // Calls visit(place, col, logits) for this thread's chunks of a span.
    template <typename Visit> MEMBER void sweep(int first, int count, Visit visit) const {
        const auto product = Walk::read(product_.part(first, count));
        Walk::sweep(count, [&](Place place) {
            if (place.col < count) {
                visit(place, first + place.col, with_bias(first + place.col, product(place)));
            }
        });
    }

    // With minus infinity for the target, and past the end.
    MEMBER Chunk others(int col, const Chunk &logits) const {
        if (col != (target & -CHUNK) && col + CHUNK <= cols) {
            return logits;
        }
        const Chunk rest =
            chunk_of([&](int i) { return col + i == target ? -INFINITY : logits.at[i]; });
        return filled_from(cols, col, rest, -INFINITY);
    }

  private:
    typename Walk::Product product_;
    const float *bias_;

    MEMBER Chunk with_bias(int col, const Chunk &product) const {
        return bias_ != nullptr ? product + typename Walk::Floats(bias_, cols).load(col) : product;
    }
};

// A sum of exponentials is sum * e^top.
struct Exponentials {
    float top, sum;
};

// Each thread rescales its sum when its largest logit grows. fmaxf drops a NaN, but the sum keeps
// it.
template <typename Walk> DEVICE Exponentials sum_of_others(const Logits<Walk> &logits) {
    float top = -FLT_MAX;
    float sum = 0;
    Walk::spans(logits.cols, [&](int first, int count) {
        logits.sweep(first, count, [&](Place, int col, const Chunk &all) {
            const Chunk others = logits.others(col, all);
            const float old_top = top;
            EACH_IN_CHUNK(i) {
                top = fmaxf(top, others.at[i]);
            }
            const Chunk terms = chunk_of([&](int i) { return fast_exp_e(others.at[i] - top); });
            sum = fmaf(sum, fast_exp_e(old_top - top), chunk_sum(terms));
        });
    });
    const float row_top = reduce_block(top, -FLT_MAX, [](float x) {
        return reduce_run(x, WARP_COLS, [](float a, float b) { return fmaxf(a, b); });
    });
    return {row_top, block_sum(sum * fast_exp_e(top - row_top))};
}

// A hot row is written in whole chunks, but for a last one that is not.
template <typename Walk> DEVICE void store_logits(const Tensor &out, int col, const Chunk &values) {
    if (col + CHUNK <= (int)out.cols) {
        typename Walk::Floats(out, blockIdx.x).store(col, values);
    } else {
        FloatRow(out, blockIdx.x).store(col, values);
    }
}

// The gradient is `largest` for the top one of the others, so its peak is known before it is
// written.
template <typename Walk>
DEVICE void write_gradient(const CrossEntropy &op, const Logits<Walk> &logits, float top,
                           float largest) {
    const bool notes_peaks = op.peaks.rows != nullptr;
    const float balance = notes_peaks ? note_row_peak(op.peaks, blockIdx.x, fabsf(largest)) : 0;
    Walk::spans(logits.cols, [&](int first, int count) {
        const SeenPeaks columns = {op.peaks.columns + first, notes_peaks ? count : 0};
        const auto seen = Walk::read(columns);
        logits.sweep(first, count, [&](Place place, int col, const Chunk &all) {
            const Chunk others = logits.others(col, all);
            const Chunk gradient = chunk_of(
                [&](int i) { return largest * __saturatef(fast_exp_e(others.at[i] - top)); });
            store_logits<Walk>(op.out, col, gradient);
            columns.raise(place.col, seen(place), gradient, balance);
        });
    });
}

template <typename Walk> ROW_KERNEL cross_entropy_kernel(const CrossEntropy op) {
    const Logits<Walk> logits(op);
    const float target = logits.of_target();
    const Exponentials others = sum_of_others(logits);
    const float top = fmaxf(others.top, target);
    const float shrink = fast_exp_e(others.top - top);
    const float denominator = others.sum * shrink + fast_exp_e(target - top);
    if (threadIdx.x == 0) {
        op.losses[blockIdx.x] = logf(denominator) - (target - top);
    }
    if (op.target_gradients != nullptr) {
        const float largest = op.scale * op.weights[blockIdx.x] * (shrink / denominator);
        if (threadIdx.x == 0) {
            op.target_gradients[blockIdx.x] = -largest * others.sum;
        }
        write_gradient(op, logits, others.top, largest);
        return;
    }
    Walk::spans(logits.cols, [&](int first, int count) {
        logits.sweep(first, count, [&](Place, int col, const Chunk &all) {
            store_logits<Walk>(op.out, col, all);
        });
    });
}

void cuda_cross_entropy(Backend *backend, const CrossEntropy *op) {
    count_launch(backend, op->product, op->product, op->out);
    // Any width is hot, in spans and with a last chunk that may be a part of one.
    Tensor whole_chunks = op->product;
    whole_chunks.cols = round_up(whole_chunks.cols, CHUNK);
    const HotIf hot = HotIf().vector(op->bias).also(Fp32Row::reads(op->out));
    with_walk_for<Fp32Row, Int8Sums, FixedRow<FORMAT_FP32, true>>(
        hot, whole_chunks, [&](auto walk) {
            walk.launch(cross_entropy_kernel<decltype(walk)>, backend, op->product.rows,
                        op->product.cols, *op);
        });
}
