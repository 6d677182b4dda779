// The kernels that only a rotating quantizer needs.
#include "cuda/kernels/chunk.cuh"

constexpr int THREADS = 128;

// A thread holds one run of one column, so a warp reads and writes neighbouring floats of each row.
static __global__ __launch_bounds__(THREADS) void rotate_columns_kernel(const Tensor from,
                                                                        const Tensor to) {
    const int64_t first_row = (int64_t)blockIdx.x * ROTATION_RUN;
    const int64_t col = (int64_t)blockIdx.y * THREADS + threadIdx.x;
    if (col >= from.cols) {
        return;
    }
    float run[ROTATION_RUN];
#pragma unroll
    for (int i = 0; i < ROTATION_RUN; i++) {
        run[i] = first_row + i < from.rows ? float_row(from, first_row + i)[col] : 0;
    }
    rotate_run(run);
#pragma unroll
    for (int i = 0; i < ROTATION_RUN; i++) {
        float_row(to, first_row + i)[col] = run[i];
    }
}

void cuda_rotate_columns(Backend *backend, const Tensor *from, const Tensor *to) {
    count_launch(backend, *from, *to);
    const dim3 grid((unsigned)(to->rows / ROTATION_RUN), (unsigned)ceil_div(to->cols, THREADS));
    launch(rotate_columns_kernel, {grid, THREADS, 0, cuda_stream(backend)}, *from, *to);
}

// A thread keeps its 8 columns' weights in registers, still in bf16, while it goes down these rows.
constexpr int OUTLIER_ROWS = 16;
constexpr int OUTLIER_CHUNKS = OUTLIER_CHANNELS / CHUNK;

static __global__ __launch_bounds__(THREADS, 4) void add_outliers_kernel(const AddOutliers op) {
    const int col = (int)(blockIdx.y * THREADS + threadIdx.x) * CHUNK;
    if (col >= op.out.cols) {
        return;
    }
    Codes weights[CHUNK][OUTLIER_CHUNKS];
    EACH_IN_CHUNK(i) {
#pragma unroll
        for (int part = 0; part < OUTLIER_CHUNKS; part++) {
            weights[i][part] =
                fetch<FORMAT_BF16>(tensor_row_data(&op.w, col + i), OUTLIER_CHANNELS, part * CHUNK);
        }
    }
    const int64_t first_row = (int64_t)blockIdx.x * OUTLIER_ROWS;
#pragma unroll 1
    for (int64_t row = first_row; row < first_row + OUTLIER_ROWS && row < op.out.rows; row++) {
        Chunk sums = load(row_of(op.product, row), col);
#pragma unroll
        for (int part = 0; part < OUTLIER_CHUNKS; part++) {
            const Chunk x =
                load_floats(float_row(op.x, row), OUTLIER_CHANNELS, part * CHUNK) * op.alpha;
            EACH_IN_CHUNK(i) {
                const Chunk w = decode<FORMAT_BF16>(weights[i][part]);
                EACH_IN_CHUNK(term) {
                    sums.at[i] = fmaf(x.at[term], w.at[term], sums.at[i]);
                }
            }
        }
        store(row_of(op.out, row), col, sums);
    }
}

void cuda_add_outliers(Backend *backend, const AddOutliers *op) {
    count_launch(backend, op->product, op->x, op->w, op->out);
    const dim3 grid((unsigned)ceil_div(op->out.rows, OUTLIER_ROWS),
                    (unsigned)ceil_div(op->out.cols, THREADS * CHUNK));
    launch(add_outliers_kernel, {grid, THREADS, 0, cuda_stream(backend)}, *op);
}
