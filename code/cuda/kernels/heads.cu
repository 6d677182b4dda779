// Attention's heads: their norms, and RoPE.
#include "cuda/kernels/peaks.cuh"

enum Treatment : unsigned {
    NORMALISED = 1,
    TURNED = 2,
    COPIED = 4,
    WRITTEN = NORMALISED | TURNED | COPIED
};

// A HeadLayout's runs, as the columns at which they end.
struct Runs {
    int ends[MAX_HEAD_RUNS];
    unsigned treatments[MAX_HEAD_RUNS];

    Runs(const HeadLayout &layout, bool in_place) {
        int end = 0;
        for (int i = 0; i < MAX_HEAD_RUNS; i++) {
            const HeadRun &run = layout.runs[i];
            ends[i] = end += (int)(run.heads * layout.head_width);
            treatments[i] =
                (run.norm ? NORMALISED : 0U) | (run.rope ? TURNED : 0U) | (in_place ? 0U : COPIED);
        }
    }

    // The part of a tensor, by size, whose heads are so treated.
    Tensor share(Tensor tensor, Treatment wanted) const {
        tensor.cols = 0;
        for (int i = 0; i < MAX_HEAD_RUNS; i++) {
            tensor.cols += (treatments[i] & wanted) != 0 ? ends[i] - (i > 0 ? ends[i - 1] : 0) : 0;
        }
        return tensor;
    }

    // Past the last head, nothing is done.
    MEMBER bool has(int col, Treatment wanted) const {
        unsigned found = 0;
#pragma unroll
        for (int i = MAX_HEAD_RUNS - 1; i >= 0; i--) {
            found = col < ends[i] ? treatments[i] : found;
        }
        return (found & wanted) != 0;
    }
};

// A row of which only the heads that are so treated are fetched and written.
template <typename R, Treatment WANTED> struct Treated : R {
    const Runs &runs;

    MEMBER Codes fetch(int col) const {
        return runs.has(col, WANTED) ? R::fetch(col) : Codes{};
    }

    MEMBER void deposit(int col, const Codes &codes) const {
        if (runs.has(col, WANTED)) {
            R::deposit(col, codes);
        }
    }

    MEMBER void store(int col, const Chunk &values) const {
        if (runs.has(col, WANTED)) {
            R::store(col, values);
        }
    }
};

// A head's arithmetic, for the kernels that go along a row of them.
template <typename Walk> class Heads {
  public:
    // `direction` is 1 to turn forwards, and -1 to turn back.
    MEMBER Heads(const HeadLayout &layout, float direction)
        : narrow_(Walk::narrow(layout.narrow)), width_((int)layout.head_width) {
        // Every chunk of a thread has the same place in its head.
        const int half = width_ / 2;
        const int col = (int)threadIdx.x * CHUNK;
        const float *angles = layout.rope + blockIdx.x % (unsigned)layout.length * width_;
        const int count = layout.rope != nullptr ? half : 0;
        cosines_ = typename Walk::Floats(angles, count).load(col & (half - 1));
        // The second of a pair turns as a first one would the other way.
        sines_ = typename Walk::Floats(angles + half, count).load(col & (half - 1)) *
                 ((col & half) == 0 ? direction : -direction);
    }

    // The next two need the whole warp.

    MEMBER float mean(const Chunk &a, const Chunk &b) const {
        const float sum = run_sum(chunk_dot(a, b), 64);
        const float beside = __shfl_xor_sync(ALL_LANES, sum, 64 / CHUNK);
        return width_ == 64 ? sum * (1.0F / 64) : (sum + beside) * (1.0F / 128);
    }

    // The other half of each pair is in another lane.
    MEMBER Chunk turned(bool wanted, const Chunk &own) const {
        if (!__any_sync(ALL_LANES, wanted)) {
            return own;
        }
        const unsigned distance = (unsigned)width_ / 2 / CHUNK;
        const Chunk other =
            chunk_of([&](int i) { return __shfl_xor_sync(ALL_LANES, own.at[i], distance); });
        if (!wanted) {
            return own;
        }
        return chunk_of(narrow_, [&](bool narrow, int i) {
            return narrow ? rotate(true, own.at[i], other.at[i], cosines_.at[i], sines_.at[i]).first
                          : fmaf(own.at[i], cosines_.at[i], -other.at[i] * sines_.at[i]);
        });
    }

    MEMBER bool begins_head(int col) const {
        return (col & (width_ - 1)) == 0;
    }

    MEMBER unsigned head_of(unsigned col) const {
        return col >> (width_ == 64 ? 6 : 7);
    }

  private:
    bool narrow_;
    int width_;
    Chunk cosines_, sines_;
};

template <typename Walk>
ROW_KERNEL heads_forward_kernel(const HeadsForward op, const __grid_constant__ Runs runs) {
    const int cols = (int)op.out.cols;
    const auto product =
        Walk::read(Treated<typename Walk::Product, WRITTEN>{{op.product, blockIdx.x}, runs});
    const Treated<typename Walk::Kept, WRITTEN> out = {{op.out, blockIdx.x}, runs};
    const Heads<Walk> heads(op.layout, 1);
    float *inverses = op.inverses + (uint64_t)blockIdx.x * heads.head_of(cols);
    Walk::sweep(cols, [&](Place place) {
        Chunk values = product(place);
        const bool normalised = runs.has(place.col, NORMALISED);
        if (__any_sync(ALL_LANES, normalised)) {
            const float inverse = fast_inverse_root(heads.mean(values, values) + GROUP_EPSILON);
            if (normalised) {
                values = multiply(Walk::narrow(op.layout.narrow), values, inverse);
                if (heads.begins_head(place.col)) {
                    inverses[heads.head_of(place.col)] = inverse;
                }
            }
        }
        out.store(place.col, heads.turned(runs.has(place.col, TURNED), values));
    });
}

void cuda_heads_forward(Backend *backend, const HeadsForward *op) {
    const Runs runs(op->layout, op->product.data == op->out.data);
    count_launch(backend, runs.share(op->product, WRITTEN), runs.share(op->out, WRITTEN));
    const HotIf hot =
        HotIf(op->out.cols, op->layout.narrow).kept({op->out}).vector(op->layout.rope);
    with_walk(hot, op->product, [&](auto walk) {
        walk.launch(heads_forward_kernel<decltype(walk)>, backend, op->out.rows, op->out.cols, *op,
                    runs);
    });
}

// A rotation keeps dot products, so the norm's gradient can be taken before turning back.
template <typename Walk>
ROOMY_ROW_KERNEL heads_backward_kernel(const HeadsBackward op, const __grid_constant__ Runs runs) {
    using Kept = typename Walk::Kept;
    const int cols = (int)op.gradient.cols;
    const Heads<Walk> heads(op.layout, -1);
    const float *inverses = op.inverses + (uint64_t)blockIdx.x * heads.head_of(cols);
    const Kept row(op.gradient, blockIdx.x);
    typename Walk::template Written<Treated<Kept, WRITTEN>> gradient = {{row, runs}};
    const auto d_out = Walk::read(row);
    const auto out = Walk::read(Treated<Kept, NORMALISED>{{op.out, blockIdx.x}, runs});
    Walk::sweep(cols, [&](Place place) {
        Chunk dy = d_out(place);
        const bool normalised = runs.has(place.col, NORMALISED);
        if (__any_sync(ALL_LANES, normalised)) {
            const float inverse = normalised ? inverses[heads.head_of(place.col)] : 0;
            const Chunk y = out(place);
            const float mean_dy_y = heads.mean(dy, y);
            if (normalised) {
                dy = norm_gradient(Walk::narrow(op.layout.narrow), dy, y, mean_dy_y, inverse);
            }
        }
        gradient.put(place, heads.turned(runs.has(place.col, TURNED), dy));
    });
    note_peaks<Walk>(op.peaks, blockIdx.x, gradient);
}

void cuda_heads_backward(Backend *backend, const HeadsBackward *op) {
    const Runs runs(op->layout, true);
    count_launch(backend, runs.share(op->out, NORMALISED), op->gradient,
                 runs.share(op->gradient, WRITTEN));
    const Tensor &gradient = op->gradient;
    const HotIf hot =
        HotIf(gradient.cols, op->layout.narrow).kept({op->out}).vector(op->layout.rope);
    with_walk_for<Bf16Row>(hot, gradient, [&](auto walk) {
        walk.launch(heads_backward_kernel<decltype(walk)>, backend, gradient.rows, gradient.cols,
                    *op, runs);
    });
}
