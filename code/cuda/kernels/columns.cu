// The kernels that scale an 8-bit operand by column, and transpose it. Each thread takes a *strip*:
// a chunk from each of 16 rows, which is 16 bytes of each of 8 rows once transposed.
#include "cuda/kernels/walks.cuh"

constexpr int STRIP_ROWS = 16;
constexpr int WORD_ROWS = 4; // which make a word of each column, and are fetched together

#define EACH_IN_WORD(r) _Pragma("unroll") for (int r = 0; (r) < WORD_ROWS; (r)++)

// Four rows' chunks, without the tensor's scales, and what to do with each.
struct FourRows {
    Chunk values[WORD_ROWS];
    RowPlan plans[WORD_ROWS];
};

// A thread's chunks of a tensor, from the row `first` down.
template <typename R> class Strip {
  public:
    MEMBER Strip(const Tensor &tensor, int first, int col)
        : top_(R(tensor, first).part(col, (int)tensor.cols - col)), stride_(tensor.stride),
          rows_(tensor.data != nullptr && col < (int)tensor.cols ? (int)tensor.rows - first : 0) {
    }

    MEMBER bool has(int row) const {
        return row < rows_;
    }

    MEMBER R operator[](int row) const {
        return top_.below(row, stride_, has(row));
    }

    // `plans` start at the strip's first row.
    MEMBER FourRows load(int first, const RowPlan *plans) const {
        FourRows rows;
        EACH_IN_WORD(r) {
            rows.values[r] = (*this)[first + r].load(0);
            rows.plans[r] = plans != nullptr && has(first + r) ? plans[first + r] : RowPlan{1};
        }
        if (top_.cols() < CHUNK) {
            EACH_IN_WORD(r) {
                rows.values[r] = filled_from(top_.cols(), 0, rows.values[r], 0);
            }
        }
        return rows;
    }

  private:
    R top_;
    int64_t stride_;
    int rows_;
};

DEVICE const RowPlan *plans_from(const RowPlan *plans, int first) {
    return plans != nullptr ? plans + first : nullptr;
}

constexpr int PEAK_WARPS = 8; // one below the other
static_assert(PEAK_WARPS * WARP_LANES == WARP_COLS, "a thread for each column");

template <typename From>
static __global__ __launch_bounds__(WARP_COLS) void column_peaks_kernel(const Tensor tensor,
                                                                        const RowPlan *plans,
                                                                        float *peaks) {
    SHARED(of_warp, float[PEAK_WARPS][WARP_COLS]);
    const int warp = (int)threadIdx.x / WARP_LANES;
    const int own_col = (int)threadIdx.x % WARP_LANES * CHUNK;
    const int first_col = (int)blockIdx.y * WARP_COLS;
    const int first_row = ((int)blockIdx.x * PEAK_WARPS + warp) * STRIP_ROWS;
    const Strip<From> strip(tensor, first_row, first_col + own_col);
    Chunk own = {};
#pragma unroll
    for (int row = 0; row < STRIP_ROWS; row += WORD_ROWS) {
        const FourRows rows = strip.load(row, plans_from(plans, first_row));
        EACH_IN_WORD(r) {
            const Chunk values = rows.values[r] * rows.plans[r].factor;
            own = chunk_of([&](int i) { return max_or_nan(own.at[i], fabsf(values.at[i])); });
        }
    }
    Fp32Row(of_warp[warp], WARP_COLS).store(own_col, own);
    __syncthreads();

    float peak = 0;
#pragma unroll
    for (int i = 0; i < PEAK_WARPS; i++) {
        peak = max_or_nan(peak, of_warp[i][threadIdx.x]);
    }
    const int col = first_col + (int)threadIdx.x;
    if (col < tensor.cols) {
        // Magnitudes order as their bits do, and a maximum is the same in any order.
        atomicMax(reinterpret_cast<unsigned *>(&peaks[col]), magnitude_bits(peak));
    }
}

ROW_KERNEL share_peak_kernel(float *peaks, int64_t count) {
    const float peak = row_peak(count, [&](int col) { return load_floats(peaks, count, col); });
    sweep(count,
          [&](int col) { store_floats(peaks, count, col, chunk_of([&](int) { return peak; })); });
}

void cuda_column_peaks(Backend *backend, const Tensor *tensor, const RowPlan *plans, bool one_scale,
                       float *peaks) {
    count_launch(backend, *tensor);
    const Tensor codes = without_scales(*tensor);
    const auto kernel = Int8Row::reads(codes)   ? column_peaks_kernel<Int8Row>
                        : E4m3Row::reads(codes) ? column_peaks_kernel<E4m3Row>
                        : Bf16Row::reads(codes) ? column_peaks_kernel<Bf16Row>
                        : Fp32Row::reads(codes) ? column_peaks_kernel<Fp32Row>
                                                : column_peaks_kernel<AnyRow>;
    const dim3 grid((unsigned)ceil_div(codes.rows, PEAK_WARPS * STRIP_ROWS),
                    (unsigned)ceil_div(codes.cols, WARP_COLS));
    launch(kernel, {grid, WARP_COLS, 0, cuda_stream(backend)}, codes, plans, peaks);
    if (one_scale) {
        count_launch(backend);
        launch_rows(share_peak_kernel, backend, 1, codes.cols, peaks, codes.cols);
    }
}

// A block's strips, side by side and one below the other. A warp reads 64 neighbouring values of a
// row and writes 64 neighbouring bytes, so it uses whole sectors without any shared memory.
constexpr int TILE_STRIPS_ACROSS = 8;
constexpr int TILE_STRIPS_DOWN = 16;
constexpr int TILE_THREADS = TILE_STRIPS_ACROSS * TILE_STRIPS_DOWN;

// Quantises four rows, and gives a word for each column.
template <Format F>
DEVICE Codes quantize_four_rows(const FourRows &rows, bool dithers, int col, const Chunk &to_code) {
    Chunk all[WORD_ROWS];
    EACH_IN_WORD(r) {
        const RowPlan &plan = rows.plans[r];
        all[r] = rounded<F>(rows.values[r] * plan.factor, to_code, {dithers, plan.key}, col);
    }
    Codes columns;
    EACH_IN_CHUNK(i) {
        columns.words[i] = word_of<F>(all[0].at[i], all[1].at[i], all[2].at[i], all[3].at[i]);
    }
    return columns;
}

template <typename From, Format F>
DEVICE void quantize_strip(const QuantizeColumns &op, bool dithers) {
    const int col =
        (int)(blockIdx.y * TILE_STRIPS_ACROSS + threadIdx.x % TILE_STRIPS_ACROSS) * CHUNK;
    const int down = (int)(blockIdx.x * TILE_STRIPS_DOWN + threadIdx.x / TILE_STRIPS_ACROSS);
    const int first_row = down * STRIP_ROWS;

    // The tile's first threads divide for one column each.
    SHARED(of_column, float[TILE_STRIPS_ACROSS * CHUNK]);
    const int own_col = (int)(blockIdx.y * TILE_STRIPS_ACROSS * CHUNK + threadIdx.x);
    if (threadIdx.x < TILE_STRIPS_ACROSS * CHUNK && own_col < op.to.rows) {
        const Scale scale = scale_within(F, own_col < op.from.cols ? op.peaks[own_col] : 0);
        of_column[threadIdx.x] = scale.to_code;
        if (blockIdx.x == 0) {
            op.to.row_scales[own_col] = scale.to_value * op.alpha;
        }
    }
    __syncthreads();
    if (col >= op.to.rows || first_row >= op.to.cols) {
        return;
    }
    const Chunk to_code =
        chunk_of([&](int i) { return of_column[threadIdx.x % TILE_STRIPS_ACROSS * CHUNK + i]; });

    const Strip<From> from(op.from, first_row, col);
    const Strip<FixedRow<F>> by_row(op.by_row, first_row, col);

    // The loop is not unrolled, so it cannot index registers: words enter at the top and move down.
    uint4 strips[CHUNK] = {};
#pragma unroll 1
    for (int row = 0; row < STRIP_ROWS; row += WORD_ROWS) {
        const FourRows rows = from.load(row, plans_from(op.plans, first_row));
        if (by_row.has(0)) {
            EACH_IN_WORD(r) {
                const RowPlan &plan = rows.plans[r];
                const Noise noise = {dithers, plan.by_row_key};
                by_row[row + r].deposit(0, quantized<F>(rows.values[r], plan.to_code, noise, col));
            }
        }
        const Codes columns = quantize_four_rows<F>(rows, dithers, col, to_code);
        EACH_IN_CHUNK(i) {
            strips[i] = {strips[i].y, strips[i].z, strips[i].w, columns.words[i]};
        }
    }
    EACH_IN_CHUNK(i) {
        char *row = static_cast<char *>(op.to.data) + (col + i) * op.to.stride;
        reinterpret_cast<uint4 *>(row)[down] = strips[i];
    }
}

#define TILE_KERNEL static __global__ __launch_bounds__(TILE_THREADS, 4) void

template <typename From, Format F, bool DITHERS>
TILE_KERNEL quantize_columns_kernel(const QuantizeColumns op) {
    quantize_strip<From, F>(op, DITHERS);
}

TILE_KERNEL quantize_any_columns_kernel(const QuantizeColumns op) {
    with_8_bits(op.to.format, [&](auto format) {
        quantize_strip<AnyRow, decltype(format)::value>(op, op.dithers);
    });
}

using ColumnsKernel = void (*)(QuantizeColumns);

// dY is bf16 or fp32, and dithered. W is fp32, and X is already in 8 bits unless it is rotated.
template <Format F> static ColumnsKernel kernel_for(const QuantizeColumns &op) {
    if (Bf16Row::reads(op.from) && op.dithers) {
        return quantize_columns_kernel<Bf16Row, F, true>;
    }
    if (Fp32Row::reads(op.from)) {
        return op.dithers ? quantize_columns_kernel<Fp32Row, F, true>
                          : quantize_columns_kernel<Fp32Row, F, false>;
    }
    if (FixedRow<F>::reads(op.from) && !op.dithers) {
        return quantize_columns_kernel<FixedRow<F>, F, false>;
    }
    return F == FORMAT_INT8 && Bf16Row::reads(op.from)
               ? quantize_columns_kernel<Bf16Row, FORMAT_INT8, false>
               : quantize_any_columns_kernel;
}

void cuda_quantize_columns(Backend *backend, const QuantizeColumns *given) {
    count_launch(backend, given->from, given->to, given->by_row);
    QuantizeColumns op = *given;
    op.from = without_scales(op.from);
    const ColumnsKernel kernel = op.to.format == FORMAT_INT8   ? kernel_for<FORMAT_INT8>(op)
                                 : op.to.format == FORMAT_E4M3 ? kernel_for<FORMAT_E4M3>(op)
                                                               : quantize_any_columns_kernel;
    const dim3 grid((unsigned)ceil_div(op.to.cols, TILE_STRIPS_DOWN * STRIP_ROWS),
                    (unsigned)ceil_div(op.to.rows, TILE_STRIPS_ACROSS * CHUNK));
    launch(kernel, {grid, TILE_THREADS, 0, cuda_stream(backend)}, op);
}
