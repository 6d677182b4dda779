// tscale's combine, and the activations of feed-forward blocks.
#include "cuda/kernels/peaks.cuh"

// These two need the whole warp.

DEVICE float group_mean(const Chunk &a, const Chunk &b) {
    return run_sum(chunk_dot(a, b), GROUP_WIDTH) * (1.0F / GROUP_WIDTH);
}

DEVICE float group_inverse(const Chunk &x) {
    return fast_inverse_root(group_mean(x, x) + GROUP_EPSILON);
}

// The chunk whose value i is the given one's value i ^ way, for a way below 4.
DEVICE Chunk exchanged(const Chunk &chunk, int way) {
    const Chunk half = chunk_of([&](int i) { return way & 1 ? chunk.at[i ^ 1] : chunk.at[i]; });
    return chunk_of([&](int i) { return way & 2 ? half.at[i ^ 2] : half.at[i]; });
}

// Where the first way of a column lies in the combined row. Each further one is a group later.
DEVICE int combined_col(unsigned col) {
    return (int)(col / GROUP_WIDTH * COMBINE_WAYS * GROUP_WIDTH + col % GROUP_WIDTH);
}

template <typename Walk> ROW_KERNEL combine_forward_kernel(const CombineForward op) {
    using Kept = typename Walk::Kept;
    const auto gate = Walk::read(Kept(op.gate, blockIdx.x));
    const auto attended = Walk::read(Kept(op.attended, blockIdx.x));
    const auto normalised = Walk::hold((int)op.gate.cols, [&](Place place) {
        const Chunk values = gate(place);
        return multiply(Walk::narrow(op.narrow), values, group_inverse(values));
    });
    const auto each_way = [&](auto visit) {
        Walk::sweep((int)op.gate.cols, [&](Place place) {
            const Chunk gates = normalised(place);
            const Chunk values = attended(place);
#pragma unroll
            for (int way = 0; way < COMBINE_WAYS; way++) {
                visit(combined_col(place.col) + way * GROUP_WIDTH,
                      multiply(Walk::narrow(op.narrow), exchanged(gates, way), values));
            }
        });
    };
    const auto peak = [&] {
        float own = 0;
        each_way([&](int, const Chunk &values) { own = chunk_peak(own, values); });
        return own;
    };
    Walk::write(op.out, peak, each_way);
}

void cuda_combine_forward(Backend *backend, const CombineForward *op) {
    count_launch(backend, op->gate, op->attended, op->out);
    const HotIf hot = HotIf(op->gate.cols, op->narrow).kept({op->gate}).out(op->out);
    with_walk_for<Bf16Row>(hot, op->attended, [&](auto walk) {
        walk.launch(combine_forward_kernel<decltype(walk)>, backend, op->out.rows, op->gate.cols,
                    *op);
    });
}

DEVICE Chunk multiply_add(bool narrow, const Chunk &a, const Chunk &b, const Chunk &sum) {
    return chunk_of(narrow, [&](bool n, int i) {
        return n ? element_add(n, sum.at[i], element_mul(n, a.at[i], b.at[i]))
                 : fmaf(a.at[i], b.at[i], sum.at[i]);
    });
}

// A chunk's six loads are enough to have under way, so this one holds nothing.
template <typename Walk> ROW_KERNEL combine_backward_kernel(const CombineBackward op) {
    using Kept = typename Walk::Kept;
    const bool narrow = Walk::narrow(op.narrow);
    const typename Walk::Product product(op.product, blockIdx.x);
    Walk::sweep((int)op.gate.cols, [&](Place place) {
        const Chunk raw_gate = Kept(op.gate, blockIdx.x).load(place.col);
        const Chunk attended = Kept(op.attended, blockIdx.x).load(place.col);
        Chunk d_out[COMBINE_WAYS];
#pragma unroll
        for (int way = 0; way < COMBINE_WAYS; way++) {
            d_out[way] = product.load(combined_col(place.col) + way * GROUP_WIDTH);
        }
        const float inverse = group_inverse(raw_gate);
        const Chunk gate = multiply(narrow, raw_gate, inverse);
        Chunk d_gate = {};
        Chunk d_attended = {};
#pragma unroll
        for (int way = 0; way < COMBINE_WAYS; way++) {
            const Chunk &dy = d_out[way];
            d_gate = multiply_add(narrow, exchanged(dy, way), exchanged(attended, way), d_gate);
            d_attended = multiply_add(narrow, dy, exchanged(gate, way), d_attended);
        }
        d_gate = norm_gradient(narrow, d_gate, gate, group_mean(d_gate, gate), inverse);
        Kept(op.d_gate, blockIdx.x).store(place.col, d_gate);
        Kept(op.d_attended, blockIdx.x).store(place.col, d_attended);
    });
}

void cuda_combine_backward(Backend *backend, const CombineBackward *op) {
    count_launch(backend, op->gate, op->attended, op->product, op->d_gate, op->d_attended);
    const HotIf hot =
        HotIf(op->gate.cols, op->narrow).kept({op->gate, op->attended, op->d_gate, op->d_attended});
    with_walk(hot, op->product, [&](auto walk) {
        walk.launch(combine_backward_kernel<decltype(walk)>, backend, op->gate.rows, op->gate.cols,
                    *op);
    });
}

// Where this block's row keeps the 1/rms of the group that holds `col`.
DEVICE int64_t group_index(int cols, int col) {
    return (int64_t)blockIdx.x * ((unsigned)cols / GROUP_WIDTH) + (unsigned)col / GROUP_WIDTH;
}

template <typename Walk> ROW_KERNEL norm_relu_forward_kernel(const ActivationForward op) {
    const auto product = Walk::read(typename Walk::Product(op.product, blockIdx.x));
    const typename Walk::Kept hidden(op.hidden, blockIdx.x);
    Walk::write_row(op.out, [&](Place place, bool last) {
        const Chunk x = product(place);
        const float inverse = group_inverse(x);
        const Chunk y = multiply(Walk::narrow(op.narrow), x, inverse);
        if (last) {
            hidden.store(place.col, y);
            if (place.col % GROUP_WIDTH == 0 && place.col < hidden.cols()) {
                op.inverses[group_index(hidden.cols(), place.col)] = inverse;
            }
        }
        return chunk_of([&](int i) { return max_or_nan(y.at[i], 0); });
    });
}

template <typename Walk> ROW_KERNEL norm_relu_backward_kernel(const ActivationBackward op) {
    using Kept = typename Walk::Kept;
    const int cols = (int)op.hidden.cols;
    const auto product = Walk::read(typename Walk::Product(op.product, blockIdx.x));
    const auto hidden = Walk::read(Kept(op.hidden, blockIdx.x));
    typename Walk::template Written<Kept> gradient = {Kept(op.gradient, blockIdx.x)};
    Walk::sweep(cols, [&](Place place) {
        const float inverse = place.col < cols ? op.inverses[group_index(cols, place.col)] : 0;
        const Chunk y = hidden(place);
        const Chunk d_out = product(place);
        const Chunk dy = chunk_of([&](int i) { return y.at[i] > 0 ? d_out.at[i] : 0; });
        gradient.put(place,
                     norm_gradient(Walk::narrow(op.narrow), dy, y, group_mean(dy, y), inverse));
    });
    note_peaks<Walk>(op.peaks, blockIdx.x, gradient);
}

// The kernels of gated units are compiled for one of these.
struct Silu {
    static MEMBER Gate gate(float x) {
        return fast_gate(x);
    }

    static MEMBER float slope(Gate gate) {
        return silu_slope(gate);
    }

    static MEMBER bool has_values(ActivationKind /*kind*/) {
        return true;
    }
};

// A plain GELU is a GEGLU whose values are ones.
struct Gelu {
    static MEMBER Gate gate(float x) {
        return gelu_gate(x, fast_gate(gelu_argument(x)).sigmoid);
    }

    static MEMBER float slope(Gate gate) {
        return gelu_slope(gate);
    }

    static MEMBER bool has_values(ActivationKind kind) {
        return kind == ACTIVATION_GEGLU;
    }
};

template <typename Walk, typename Unit> ROW_KERNEL glu_forward_kernel(const ActivationForward op) {
    const bool has_values = Unit::has_values(op.kind);
    const int width = (int)op.out.cols;
    const int values_width = has_values ? width : 0;
    const typename Walk::Product product(op.product, blockIdx.x);
    const typename Walk::Kept hidden(op.hidden, blockIdx.x);
    const auto gates = Walk::read(product.part(0, width));
    const auto ups = Walk::read(product.part(width, values_width));
    Walk::write_row(op.out, [&](Place place, bool last) {
        const Chunk gate = gates(place);
        const Chunk up = ups(place);
        if (last && op.product.data != op.hidden.data) {
            hidden.part(0, width).store(place.col, gate);
            hidden.part(width, values_width).store(place.col, up);
        }
        return chunk_of(Walk::narrow(op.narrow), [&](bool narrow, int i) {
            return glu(narrow, Unit::gate(gate.at[i]), has_values ? up.at[i] : 1);
        });
    });
}

template <typename Walk, typename Unit>
ROW_KERNEL glu_backward_kernel(const ActivationBackward op) {
    using Kept = typename Walk::Kept;
    const bool has_values = Unit::has_values(op.kind);
    const int width = (int)op.product.cols;
    const int values_width = has_values ? width : 0;
    const Kept hidden(op.hidden, blockIdx.x);
    const Kept gradient(op.gradient, blockIdx.x);
    const auto product = Walk::read(typename Walk::Product(op.product, blockIdx.x));
    const auto gates = Walk::read(hidden.part(0, width));
    const auto ups = Walk::read(hidden.part(width, values_width));
    typename Walk::template Written<Kept> d_gates = {gradient.part(0, width)};
    typename Walk::template Written<Kept> d_ups = {gradient.part(width, values_width)};
    Walk::sweep(width, [&](Place place) {
        const Chunk dy = product(place);
        const Chunk gate = gates(place);
        const Chunk up = ups(place);
        Chunk d_up;
        const Chunk d_gate = chunk_of(Walk::narrow(op.narrow), [&](bool narrow, int i) {
            const Gate own = Unit::gate(gate.at[i]);
            const Pair both =
                glu_gradient(narrow, dy.at[i], own, Unit::slope(own), has_values ? up.at[i] : 1);
            d_up.at[i] = both.second;
            return both.first;
        });
        d_gates.put(place, d_gate);
        if (has_values) {
            d_ups.put(place, d_up);
        }
    });
    note_peaks<Walk>(op.peaks, blockIdx.x, d_gates, d_ups);
}

void cuda_activation_forward(Backend *backend, const ActivationForward *op) {
    const bool in_place = op->kind != ACTIVATION_NORM_RELU && op->product.data == op->hidden.data;
    count_launch(backend, op->product, in_place ? Tensor{} : op->hidden, op->out);
    const HotIf hot = HotIf(op->out.cols, op->narrow).kept({op->hidden}).out(op->out);
    with_walk(hot, op->product, [&](auto walk) {
        using Walk = decltype(walk);
        Walk::launch(op->kind == ACTIVATION_NORM_RELU ? norm_relu_forward_kernel<Walk>
                     : op->kind == ACTIVATION_SWIGLU  ? glu_forward_kernel<Walk, Silu>
                                                      : glu_forward_kernel<Walk, Gelu>,
                     backend, op->out.rows, op->out.cols, *op);
    });
}

void cuda_activation_backward(Backend *backend, const ActivationBackward *op) {
    count_launch(backend, op->hidden, op->product, op->gradient);
    const HotIf hot = HotIf(op->product.cols, op->narrow).kept({op->hidden, op->gradient});
    with_walk(hot, op->product, [&](auto walk) {
        using Walk = decltype(walk);
        Walk::launch(op->kind == ACTIVATION_NORM_RELU ? norm_relu_backward_kernel<Walk>
                     : op->kind == ACTIVATION_SWIGLU  ? glu_backward_kernel<Walk, Silu>
                                                      : glu_backward_kernel<Walk, Gelu>,
                     backend, op->product.rows, op->product.cols, *op);
    });
}
