// Copies, and the operations that are indexed by token ids.
#include "cuda/row_block.cuh"

#include <float.h>

ROW_KERNEL copy_kernel(const Tensor from, const Tensor to) {
    const Row source = row_of(from, blockIdx.x);
    write_row(to, [&](int col, bool) { return load(source, col); });
}

void cuda_copy(Backend *backend, const Tensor *from, const Tensor *to) {
    launch_rows(copy_kernel, backend, to->rows, to->cols, *from, *to);
}

DEVICE float token_factor(float alpha, const float *factors, int64_t token) {
    return factors != nullptr ? alpha * factors[token] : alpha;
}

ROW_KERNEL gather_kernel(const Gather op) {
    const float *entry = float_row(op.table, op.ids[blockIdx.x]);
    const float factor = token_factor(op.alpha, op.factors, blockIdx.x);
    const Row addend = row_of(op.addend, blockIdx.x);
    write_row(op.out, [&](int col, bool) {
        return load(addend, col) + load_floats(entry, op.out.cols, col) * factor;
    });
}

void cuda_gather(Backend *backend, const Gather *op) {
    launch_rows(gather_kernel, backend, op->out.rows, op->out.cols, *op);
}

constexpr int SCATTER_BLOCKS = 1024;

// Each id belongs to one block, whose warps look through the tokens for it, 32 at a time and in
// order. So every sum has one writer, and needs neither atomics nor a sort.
ROW_KERNEL scatter_kernel(const Scatter op) {
    const int64_t tokens = op.rows.rows;
    for (int64_t first = 0; first < tokens; first += WARP_LANES) {
        const int64_t watched = first + threadIdx.x % WARP_LANES;
        const bool ours = watched < tokens && (unsigned)op.ids[watched] % gridDim.x == blockIdx.x;
        for (unsigned found = __ballot_sync(ALL_LANES, ours); found != 0; found &= found - 1) {
            const int64_t token = first + __ffs((int)found) - 1;
            float *entry = float_row(op.table, op.ids[token]);
            const float factor = token_factor(op.alpha, op.factors, token);
            const Row row = row_of(op.rows, token);
            sweep(row.cols, [&](int col) {
                const Chunk sum = load_floats(entry, row.cols, col);
                store_floats(entry, row.cols, col, sum + load(row, col) * factor);
            });
        }
    }
}

void cuda_scatter(Backend *backend, const Scatter *op) {
    const int64_t blocks = min_i64(op->rows.rows, SCATTER_BLOCKS);
    launch_rows(scatter_kernel, backend, blocks, op->rows.cols, *op);
}

// The softmax's denominator is sum * e^top.
struct Denominator {
    float top, sum;
};

// One pass over the logits: each thread rescales its sum when its largest logit grows. fmaxf drops
// a NaN, but the sum keeps it.
template <typename Logits> DEVICE Denominator softmax_denominator(int cols, Logits logits_at) {
    float top = -FLT_MAX;
    float sum = 0;
    sweep(cols, [&](int col) {
        const Chunk logits = logits_at(col);
        const float old_top = top;
        EACH_IN_CHUNK(i) {
            top = col + i < cols ? fmaxf(top, logits.at[i]) : top;
        }
        const Chunk terms =
            chunk_of([&](int i) { return col + i < cols ? fast_exp(logits.at[i] - top) : 0; });
        sum = sum * fast_exp(old_top - top) + chunk_sum(terms);
    });
    const float row_top = reduce_block(top, [](float a, float b) { return fmaxf(a, b); });
    return {row_top, block_sum(sum * fast_exp(top - row_top))};
}

ROW_KERNEL cross_entropy_kernel(const CrossEntropy op) {
    const int64_t token = blockIdx.x;
    const Row product = row_of(op.product, token);
    const auto logits_at = [&](int col) {
        const Chunk logits = load(product, col);
        return op.bias != nullptr ? logits + load_floats(op.bias, product.cols, col) : logits;
    };
    const Denominator denominator = softmax_denominator(product.cols, logits_at);
    const float inverse = 1 / denominator.sum;
    const bool training = op.target_gradients != nullptr;
    const float weight = training ? op.scale * op.weights[token] : 0;
    const int target = op.targets[token];
    sweep(product.cols, [&](int col) {
        Chunk values = logits_at(col);
        EACH_IN_CHUNK(i) {
            const float shifted = values.at[i] - denominator.top;
            const float probability = fast_exp(shifted) * inverse;
            if (col + i == target) {
                op.losses[token] = logf(denominator.sum) - shifted;
                if (training) {
                    op.target_gradients[token] = weight * (probability - 1);
                }
            }
            if (training) {
                values.at[i] = col + i == target ? 0 : weight * probability;
            }
        }
        store_floats(float_row(op.out, token), product.cols, col, values);
    });
}

void cuda_cross_entropy(Backend *backend, const CrossEntropy *op) {
    launch_rows(cross_entropy_kernel, backend, op->product.rows, op->product.cols, *op);
}
