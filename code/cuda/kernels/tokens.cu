// Copies, and the operations that are indexed by token ids.
#include "cuda/kernels/walks.cuh"

template <typename Walk> ROW_KERNEL copy_kernel(const Tensor from, const Tensor to) {
    const auto source = Walk::read(typename Walk::Product(from, blockIdx.x));
    Walk::write_row(to, [&](Place place, bool) { return source(place); });
}

// A hot copy of fp32 would let what is past bf16's range overflow, so there is none.
void cuda_copy(Backend *backend, const Tensor *from, const Tensor *to) {
    count_launch(backend, *from, *to);
    const HotIf hot = HotIf(to->cols).out(*to).also(to->rows <= from->rows);
    with_walk(hot, *from, [&](auto walk) {
        walk.launch(copy_kernel<decltype(walk)>, backend, to->rows, to->cols, *from, *to);
    });
}

DEVICE float token_factor(float alpha, const float *factors, int64_t token) {
    return factors != nullptr ? alpha * factors[token] : alpha;
}

// Stands for the table's rows that a tensor's tokens name.
static Tensor floats_like(Tensor tensor) {
    tensor.format = FORMAT_FP32;
    return tensor;
}

template <typename Walk> ROW_KERNEL gather_kernel(const Gather op) {
    const auto entry = Walk::read(typename Walk::Floats(op.table, op.ids[blockIdx.x]));
    const auto addend = Walk::read(typename Walk::Product(op.addend, blockIdx.x));
    const float factor = token_factor(op.alpha, op.factors, blockIdx.x);
    const auto sum_at = [&](Place place) { return addend(place) + entry(place) * factor; };
    if (op.out.format == FORMAT_FP32) {
        const typename Walk::Floats out(op.out, blockIdx.x);
        Walk::sweep(out.cols(), [&](Place place) { out.store(place.col, sum_at(place)); });
    } else {
        const typename Walk::Kept out(op.out, blockIdx.x);
        Walk::sweep(out.cols(), [&](Place place) { out.store(place.col, sum_at(place)); });
    }
}

void cuda_gather(Backend *backend, const Gather *op) {
    count_launch(backend, op->addend, op->out, floats_like(op->out));
    const HotIf hot = HotIf(op->out.cols)
                          .floats({op->table})
                          .also(Fp32Row::takes(op->out) || Bf16Row::takes(op->out));
    with_walk_for<Bf16Row, Fp32Row, Int8Sums>(hot, op->addend, [&](auto walk) {
        walk.launch(gather_kernel<decltype(walk)>, backend, op->out.rows, op->out.cols, *op);
    });
}

constexpr int SCATTER_BLOCKS = 1024;

// Each id belongs to one block, whose warps look through the tokens for it, 32 at a time and in
// order. So every sum has one writer, and needs neither atomics nor a sort.
template <typename R, typename Floats> ROW_KERNEL scatter_kernel(const Scatter op) {
    const int64_t tokens = op.rows.rows;
    for (int64_t first = 0; first < tokens; first += WARP_LANES) {
        const int64_t watched = first + threadIdx.x % WARP_LANES;
        const bool ours = watched < tokens && (unsigned)op.ids[watched] % gridDim.x == blockIdx.x;
        for (unsigned found = __ballot_sync(ALL_LANES, ours); found != 0; found &= found - 1) {
            const int64_t token = first + __ffs((int)found) - 1;
            const Floats entry(op.table, op.ids[token]);
            const R row(without_scales(op.rows), token);
            const float scale = op.rows.row_scales != nullptr ? op.rows.row_scales[token] : 1;
            const float factor = token_factor(op.alpha, op.factors, token);
            sweep(row.cols(), [&](int col) {
                entry.store(col, entry.load(col) + row.load(col) * scale * factor);
            });
        }
    }
}

void cuda_scatter(Backend *backend, const Scatter *op) {
    count_launch(backend, op->rows, floats_like(op->rows), floats_like(op->rows));
    const int64_t blocks = min_i64(op->rows.rows, SCATTER_BLOCKS);
    const Tensor rows = without_scales(op->rows);
    const auto kernel = !Fp32Row::takes(op->table) ? scatter_kernel<AnyRow, FloatRow>
                        : Fp32Row::takes(rows)     ? scatter_kernel<Fp32Row, Fp32Row>
                        : Bf16Row::takes(rows)     ? scatter_kernel<Bf16Row, Fp32Row>
                        : Int8Row::takes(rows)     ? scatter_kernel<Int8Row, Fp32Row>
                        : E4m3Row::takes(rows)     ? scatter_kernel<E4m3Row, Fp32Row>
                                                   : scatter_kernel<AnyRow, FloatRow>;
    launch_rows(kernel, backend, blocks, op->rows.cols, *op);
}
