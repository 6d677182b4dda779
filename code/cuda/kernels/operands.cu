// The kernels that go along the rows of an 8-bit matmul's operands, and of its product.
#include "cuda/kernels/peaks.cuh"
#include "cuda/kernels/rotation.cuh"

template <typename Walk, Format F, typename Values>
DEVICE void write_codes(const QuantizeRows &op, int cols, const Values &values, float peak) {
    const Scale scale = scale_within(F, peak);
    const Noise noise = noise_for_row(op.dither, DITHER_INPUT_GRADIENT, blockIdx.x);
    const FixedRow<F> to(op.to, blockIdx.x);
    Walk::sweep(to.cols(), [&](Place place) {
        const Chunk line = values(place);
        const Codes codes = quantized<F>(line, scale.to_code, noise, place.col);
        to.deposit(place.col, codes);
        if (Walk::TALLIES && op.to.tally != nullptr && place.col < cols) {
            add_to_tally(op.to.tally, F, cols - place.col, line * scale.to_code, decode<F>(codes));
        }
    });
    if (threadIdx.x == 0) {
        op.to.row_scales[blockIdx.x] = scale.to_value * op.alpha;
    }
}

template <typename Walk>
ROOMY_ROW_KERNEL quantize_rows_kernel(const __grid_constant__ QuantizeRows op) {
    const int cols = (int)op.to.cols;
    const typename Walk::Product from(op.from, blockIdx.x);
    const auto source = Walk::read(from);
    const int outlier = op.apart.data != nullptr ? own_outlier(op.outliers) : NO_OUTLIER;
    const auto line = Walk::hold(cols, [&](Place place) {
        return op.rotates ? rotated(without(outlier, source(place), place.col)) : source(place);
    });
    if (op.apart.data != nullptr) {
        copy_outliers(op.outliers, from, op.apart);
    }
    const float peak =
        op.fixed_peak != nullptr ? *op.fixed_peak : block_peak(own_peak<Walk>(cols, line));
    Walk::with_8_bits(op.to.format, [&](auto format) {
        const int tallied = op.rotates ? cols : from.cols();
        write_codes<Walk, decltype(format)::value>(op, tallied, line, peak);
    });
}

void cuda_quantize_rows(Backend *backend, const QuantizeRows *op) {
    count_launch(backend, op->from, op->to, op->apart);
    const HotIf hot = HotIf(op->to.cols).out(op->to);
    with_walk_for<Bf16Row, Fp32Row>(hot, op->from, [&](auto walk) {
        walk.launch(quantize_rows_kernel<decltype(walk)>, backend, op->to.rows, op->to.cols, *op);
    });
}

// Without `columns`, only the rows' peaks are wanted.
template <typename Walk> ROW_KERNEL find_peaks_kernel(const Tensor tensor, const Peaks peaks) {
    const int cols = (int)tensor.cols;
    const auto values = Walk::read(typename Walk::Product(tensor, blockIdx.x));
    const float peak = block_peak(own_peak<Walk>(cols, values));
    if (peaks.columns != nullptr) {
        raise_columns<Walk>(peaks.columns, cols, values, note_row_peak(peaks, blockIdx.x, peak));
    } else if (threadIdx.x == 0) {
        peaks.rows[blockIdx.x] = peak;
    }
}

void cuda_find_peaks(Backend *backend, const Tensor *tensor, const Peaks *peaks) {
    count_launch(backend, *tensor);
    with_walk_for<Bf16Row, Fp32Row>(HotIf(tensor->cols), *tensor, [&](auto walk) {
        walk.launch(find_peaks_kernel<decltype(walk)>, backend, tensor->rows, tensor->cols, *tensor,
                    *peaks);
    });
}

constexpr int TOKEN_THREADS = 128;

template <Format F>
static __global__ __launch_bounds__(TOKEN_THREADS) void plan_tokens_kernel(const PlanTokens op) {
    const int64_t token = (int64_t)blockIdx.x * TOKEN_THREADS + threadIdx.x;
    if (token >= op.by_row.rows) {
        return;
    }
    const bool balanced = op.peaks.rows != nullptr;
    const float peak = balanced ? op.peaks.rows[token] : 0;
    const Balance balance = balanced ? balance_of(op.peaks, token, peak) : Balance{1, 1};
    const Scale scale = scale_within(F, peak);
    op.gradient[token] = {
        balance.gradient,
        noise_for_row(op.dither, DITHER_WEIGHT_GRADIENT, token).row_key,
        scale.to_code,
        noise_for_row(op.dither, DITHER_INPUT_GRADIENT, token).row_key,
    };
    op.input[token] = {(op.input_scales != nullptr ? op.input_scales[token] : 1) * balance.input};
    if (op.by_row.data != nullptr) {
        op.by_row.row_scales[token] = scale.to_value;
    }
}

void cuda_plan_tokens(Backend *backend, const PlanTokens *op) {
    count_launch(backend);
    const auto blocks = (unsigned)ceil_div(op->by_row.rows, TOKEN_THREADS);
    const Format format = op->by_row.format;
    const auto kernel = format == FORMAT_E4M3   ? plan_tokens_kernel<FORMAT_E4M3>
                        : format == FORMAT_E5M2 ? plan_tokens_kernel<FORMAT_E5M2>
                                                : plan_tokens_kernel<FORMAT_INT8>;
    launch(kernel, {blocks, TOKEN_THREADS, 0, cuda_stream(backend)}, *op);
}

template <typename Walk>
ROW_KERNEL add_product_kernel(const Tensor product, float alpha, bool accumulate, const Tensor to) {
    using Floats = typename Walk::Floats;
    const Floats sums(to, blockIdx.x);
    const auto terms = Walk::read(typename Walk::Product(product, blockIdx.x));
    const auto earlier =
        Walk::read(Floats(float_row(to, blockIdx.x), accumulate ? sums.cols() : 0));
    Walk::sweep(sums.cols(),
                [&](Place place) { sums.store(place.col, earlier(place) + terms(place) * alpha); });
}

void cuda_add_product(Backend *backend, const Tensor *product, float alpha, bool accumulate,
                      const Tensor *to) {
    count_launch(backend, *product, *to, accumulate ? *to : Tensor{});
    const HotIf hot = HotIf(to->cols).floats({*to});
    with_walk_for<Int8Sums, FixedRow<FORMAT_FP32, true>>(hot, *product, [&](auto walk) {
        walk.launch(add_product_kernel<decltype(walk)>, backend, to->rows, to->cols, *product,
                    alpha, accumulate, *to);
    });
}
