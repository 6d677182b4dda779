// Attention's heads: their norms, their gains, and RoPE.
#include "cuda/kernels/peaks.cuh"

#include <type_traits>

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

// A head's arithmetic, for the kernels that go along a row of them. Those of up to WIDEST values
// can be normalised, and any can be turned.
template <typename Walk, int WIDEST> class Heads {
  public:
    // `direction` is 1 to turn forwards, and -1 to turn back.
    MEMBER Heads(const HeadLayout &layout, unsigned row, float direction)
        : narrow_(Walk::narrow(layout.narrow)), width_((int)layout.head_width) {
        // Every chunk of a thread has the same place in its head.
        const int half = width_ / 2;
        const int col = (int)threadIdx.x * CHUNK;
        const float *angles = layout.rope + row % (unsigned)layout.length * width_;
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
        if (WIDEST == 256 && width_ == 256) {
            const float half = sum + beside;
            return (half + __shfl_xor_sync(ALL_LANES, half, 128 / CHUNK)) * (1.0F / 256);
        }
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
        return col >> (WIDEST == 256 && width_ == 256 ? 8 : width_ == 64 ? 6 : 7);
    }

  private:
    bool narrow_;
    int width_;
    Chunk cosines_, sines_;
};

// Gains have kernels of their own, so that other heads pay nothing for them. Those also take the
// norms that tscale lacks: of 256 values, or with another epsilon.
static bool needs_gained_kernel(const HeadLayout &layout) {
    bool has_norms = false;
    for (const HeadRun &run : layout.runs) {
        has_norms |= run.norm;
    }
    return layout.runs[0].gain != nullptr ||
           (has_norms && (layout.head_width == 256 || layout.epsilon != GROUP_EPSILON));
}

static HotIf hot_if_aligned(const HeadLayout &layout, int64_t cols, const Tensor &out,
                            const Tensor &normed) {
    return HotIf(cols, layout.narrow)
        .kept({out})
        .also(normed.data == nullptr || Bf16Row::takes(normed))
        .vector(layout.rope)
        .vector(layout.runs[0].gain)
        .vector(layout.runs[1].gain);
}

static_assert(MAX_GAINED_RUNS == 2, "a column's gain is the first run's or the second's");

// Of the head that holds a column; NULL if it has none.
DEVICE const float *gain_at(const HeadLayout &layout, const Runs &runs, int col) {
    return col < runs.ends[0]   ? layout.runs[0].gain
           : col < runs.ends[1] ? layout.runs[1].gain
                                : nullptr;
}

template <typename Walk>
DEVICE Chunk with_gain(const HeadLayout &layout, const float *gain, int col, const Chunk &values) {
    const int width = (int)layout.head_width;
    return multiply(Walk::narrow(layout.narrow), values,
                    typename Walk::Floats(gain, width).load(col & (width - 1)));
}

// Only the general walk needs a ROOMY_ROW_KERNEL.
template <typename Walk, bool GAINED>
static __global__
__launch_bounds__(MAX_ROW_THREADS, std::is_same_v<Walk, General> ? 1 : 0) void heads_forward_kernel(
    const HeadsForward op, const __grid_constant__ Runs runs) {
    const int cols = (int)op.out.cols;
    const auto product =
        Walk::read(Treated<typename Walk::Product, WRITTEN>{{op.product, blockIdx.x}, runs});
    const Treated<typename Walk::Kept, WRITTEN> out = {{op.out, blockIdx.x}, runs};
    const float epsilon = GAINED ? op.layout.epsilon : GROUP_EPSILON;
    const Heads<Walk, GAINED ? 256 : 128> heads(op.layout, blockIdx.x, 1);
    float *inverses = op.inverses + (uint64_t)blockIdx.x * heads.head_of(cols);
    Walk::sweep(cols, [&](Place place) {
        Chunk values = product(place);
        const bool normalised = runs.has(place.col, NORMALISED);
        if (__any_sync(ALL_LANES, normalised)) {
            const float inverse = fast_inverse_root(heads.mean(values, values) + epsilon);
            if (normalised) {
                values = multiply(Walk::narrow(op.layout.narrow), values, inverse);
                if (heads.begins_head(place.col)) {
                    inverses[heads.head_of(place.col)] = inverse;
                }
            }
        }
        if constexpr (GAINED) {
            if (const float *gain = gain_at(op.layout, runs, place.col)) {
                typename Walk::Kept(op.normed, blockIdx.x).store(place.col, values);
                values = with_gain<Walk>(op.layout, gain, place.col, values);
            }
        }
        out.store(place.col, heads.turned(runs.has(place.col, TURNED), values));
    });
}

void cuda_heads_forward(Backend *backend, const HeadsForward *op) {
    const Runs runs(op->layout, op->product.data == op->out.data);
    count_launch(backend, runs.share(op->product, WRITTEN), runs.share(op->out, WRITTEN),
                 op->normed);
    const HotIf hot = hot_if_aligned(op->layout, op->out.cols, op->out, op->normed);
    with_walk(hot, op->product, [&](auto walk) {
        using Walk = decltype(walk);
        Walk::launch(needs_gained_kernel(op->layout) ? heads_forward_kernel<Walk, true>
                                                     : heads_forward_kernel<Walk, false>,
                     backend, op->out.rows, op->out.cols, *op, runs);
    });
}

// A rotation keeps dot products, so the norm's gradient can be taken before turning back.
template <typename Walk>
ROOMY_ROW_KERNEL heads_backward_kernel(const HeadsBackward op, const __grid_constant__ Runs runs) {
    using Kept = typename Walk::Kept;
    const int cols = (int)op.gradient.cols;
    const Heads<Walk, 128> heads(op.layout, blockIdx.x, -1);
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

// The normalised heads of a row: from `normed` as far as that goes, and then from the output.
template <typename R> struct Normalised : Treated<R, NORMALISED> {
    R normed;

    MEMBER Codes fetch(int col) const {
        return col < normed.cols() ? normed.fetch(col) : Treated<R, NORMALISED>::fetch(col);
    }

    MEMBER Chunk load(int col) const {
        return (col < normed.cols() ? normed : R(*this)).load(col);
    }
};

// A head with a gain is turned back first, and any other last. Adds to the thread's `sums` for the
// gains' gradients.
template <typename Walk>
DEVICE void gained_backward_row(const HeadsBackward &op, const Runs &runs, unsigned index,
                                Chunk (&sums)[MAX_GAINED_RUNS]) {
    using Kept = typename Walk::Kept;
    const int cols = (int)op.gradient.cols;
    const Heads<Walk, 256> heads(op.layout, index, -1);
    const Kept row(op.gradient, index);
    typename Walk::template Written<Treated<Kept, WRITTEN>> gradient = {{row, runs}};
    const auto d_out = Walk::read(row);
    const auto normed = Walk::read(Normalised<Kept>{{{op.out, index}, runs}, {op.normed, index}});
    Walk::sweep(cols, [&](Place place) {
        const float *gain = gain_at(op.layout, runs, place.col);
        const bool turned = runs.has(place.col, TURNED);
        const bool normalised = runs.has(place.col, NORMALISED);
        Chunk dy = heads.turned(turned && gain != nullptr, d_out(place));
        if (__any_sync(ALL_LANES, normalised)) {
            const uint64_t head = (uint64_t)index * heads.head_of(cols) + heads.head_of(place.col);
            const float inverse = normalised ? op.inverses[head] : 0;
            const Chunk y = normed(place);
            if (gain != nullptr) {
                const bool is_first = place.col < runs.ends[0];
                EACH_IN_CHUNK(i) {
                    const float term = dy.at[i] * y.at[i];
                    sums[0].at[i] += is_first ? term : 0;
                    sums[1].at[i] += is_first ? 0 : term;
                }
                dy = with_gain<Walk>(op.layout, gain, place.col, dy);
            }
            const float mean_dy_y = heads.mean(dy, y);
            if (normalised) {
                dy = norm_gradient(Walk::narrow(op.layout.narrow), dy, y, mean_dy_y, inverse);
            }
        }
        gradient.put(place, heads.turned(turned && gain == nullptr, dy));
    });
    note_peaks<Walk>(op.peaks, index, gradient);
}

// Adds up the chunks of the threads that have the same place in a head, in a fixed order.
DEVICE void sum_over_heads(const Chunk &own, int width, float *total) {
    SHARED(chunks, float[MAX_ROW_THREADS * CHUNK]);
    __syncthreads(); // the last sum has been read
    EACH_IN_CHUNK(i) {
        chunks[threadIdx.x * CHUNK + i] = own.at[i];
    }
    __syncthreads();
    for (int z = (int)threadIdx.x; z < width; z += (int)blockDim.x) {
        float sum = 0;
#pragma unroll 1
        for (int col = z; col < sweep_width(); col += width) {
            sum += chunks[col];
        }
        total[z] = sum;
    }
}

// Block b takes every gridDim.x-th row. With `parts`, which are [runs, blocks, head_width], it sums
// the gains' gradients there.
template <typename Walk>
ROOMY_ROW_KERNEL gained_backward_kernel(const HeadsBackward op, const __grid_constant__ Runs runs,
                                        float *parts) {
    Chunk sums[MAX_GAINED_RUNS] = {};
#pragma unroll 1
    for (unsigned row = blockIdx.x; row < op.gradient.rows; row += gridDim.x) {
        gained_backward_row<Walk>(op, runs, row, sums);
    }
    if (parts != nullptr) {
        const int width = (int)op.layout.head_width;
#pragma unroll
        for (unsigned run = 0; run < MAX_GAINED_RUNS; run++) {
            sum_over_heads(sums[run], width, parts + (run * gridDim.x + blockIdx.x) * width);
        }
    }
}

void cuda_heads_backward(Backend *backend, const HeadsBackward *op, float *parts,
                         int64_t part_floats) {
    const Runs runs(op->layout, true);
    count_launch(backend, runs.share(op->out, NORMALISED), op->gradient,
                 runs.share(op->gradient, WRITTEN));
    const Tensor &gradient = op->gradient;
    const int64_t width = op->layout.head_width;
    const bool trains = heads_train_gains(&op->layout);
    const int64_t blocks = trains ? min_i64(min_i64(gradient.rows, MAX_GAIN_PARTS),
                                            part_floats / (MAX_GAINED_RUNS * width))
                                  : gradient.rows;
    const HotIf hot = hot_if_aligned(op->layout, gradient.cols, op->out, op->normed);
    with_walk_for<Bf16Row>(hot, gradient, [&](auto walk) {
        using Walk = decltype(walk);
        if (needs_gained_kernel(op->layout)) {
            Walk::launch(gained_backward_kernel<Walk>, backend, blocks, gradient.cols, *op, runs,
                         trains ? parts : nullptr);
        } else {
            Walk::launch(heads_backward_kernel<Walk>, backend, blocks, gradient.cols, *op, runs);
        }
    });
    for (int run = 0; run < MAX_GAINED_RUNS; run++) {
        if (float *d_gain = op->layout.runs[run].d_gain) {
            cuda_add_parts(backend, parts + run * blocks * width, blocks, width, d_gain);
        }
    }
}
