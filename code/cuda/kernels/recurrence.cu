// The Elman recurrence, and the silu that leads into it.
//
// One launch takes whole sequences through time, a block for each. The state stays in shared
// memory, and the weight is read at every step, from the L1 cache if it fits there. For the
// product, the threads stand in slices, each of which sums over some of the weight's rows. The
// first slice then adds those sums, and does the element-wise work.
#include "cuda/kernels/row_block.cuh"

ROW_KERNEL silu_forward_kernel(const SiluForward op) {
    const Row product = row_of(op.product, blockIdx.x);
    const Row hidden = row_of(op.hidden, blockIdx.x);
    const int width = (int)op.out.cols;
    write_row(op.out, [&](int col, bool last) {
        const Chunk x = col < width ? load(product, col) : Chunk{};
        if (last && col < width) {
            store(hidden, col, x);
        }
        return chunk_of(op.narrow, [&](bool n, int i) { return silu(n, fast_gate(x.at[i])); });
    });
    sweep(hidden.cols - width,
          [&](int col) { store(hidden, width + col, load(product, width + col)); });
}

void cuda_silu_forward(Backend *backend, const SiluForward *op) {
    count_launch(backend, op->product, op->hidden, op->out);
    launch_rows(silu_forward_kernel, backend, op->out.rows, op->out.cols, *op);
}

ROW_KERNEL silu_backward_kernel(const SiluBackward op) {
    const Row product = row_of(op.product, blockIdx.x);
    const Row x_row = row_of(op.x, blockIdx.x);
    sweep(x_row.cols, [&](int col) {
        const Chunk x = load(x_row, col);
        const Chunk slopes = chunk_of([&](int i) { return silu_slope(fast_gate(x.at[i])); });
        store(row_of(op.dx, blockIdx.x), col, multiply(op.narrow, load(product, col), slopes));
    });
}

void cuda_silu_backward(Backend *backend, const SiluBackward *op) {
    count_launch(backend, op->x, op->product, op->dx);
    launch_rows(silu_backward_kernel, backend, op->x.rows, op->x.cols, *op);
}

constexpr int MAX_SLICES = 16; // more would take longer to add up than they save
static_assert(MOST_RECURRENT_WIDTH <= MAX_ROW_THREADS * CHUNK, "a slice spans the whole state");

// A block's shared memory.
struct Exchange {
    float passed[MOST_RECURRENT_WIDTH];  // what one step passes to the next
    float sums[MAX_ROW_THREADS * CHUNK]; // [slices, width]
};

NUM_INLINE int slice_count(int64_t width) {
    const int fitting = MAX_ROW_THREADS * CHUNK / (int)width;
    return fitting < MAX_SLICES ? fitting : MAX_SLICES;
}

template <Format F> DEVICE Chunk slice_sums(const Tensor &matrix, const float *passed) {
    const int width = (int)matrix.cols;
    const int slices = slice_count(width);
    const int col = (int)threadIdx.x * CHUNK % width;
    Chunk sums = {};
#pragma unroll 4
    for (int row = (int)threadIdx.x * CHUNK / width; row < width; row += slices) {
        const Chunk terms = decode<F>(fetch<F>(tensor_row_data(&matrix, row), width, col));
        EACH_IN_CHUNK(i) {
            sums.at[i] = fmaf(passed[row], terms.at[i], sums.at[i]);
        }
    }
    return sums;
}

// Gives each thread of the first slice its chunk of `passed` * matrix, from its chunk of `passed`,
// and the others zeros. The whole block must call this.
DEVICE Chunk feed_back(Exchange &exchange, const Tensor &matrix, const Chunk &passed) {
    const int width = (int)matrix.cols;
    const int slices = slice_count(width);
    const int col = (int)threadIdx.x * CHUNK;
    store_floats(exchange.passed, width, col, passed);
    __syncthreads();
    if (col < slices * width) {
        store_floats(exchange.sums, slices * width, col,
                     matrix.format == FORMAT_BF16
                         ? slice_sums<FORMAT_BF16>(matrix, exchange.passed)
                         : slice_sums<FORMAT_FP32>(matrix, exchange.passed));
    }
    __syncthreads();
    Chunk total = {};
    for (int slice = 0; col < width && slice < slices; slice++) {
        total = total + load_floats(exchange.sums + slice * width, width, col);
    }
    return total;
}

// A view in which this block's row is the given one, for write_row.
DEVICE Tensor with_block_at(Tensor tensor, int64_t row) {
    tensor.data = tensor_row_data(&tensor, row - blockIdx.x);
    tensor.row_scales += tensor.row_scales != nullptr ? row - blockIdx.x : 0;
    return tensor;
}

// A step's own rows are fetched before its product, which hides their latency.
ROW_KERNEL recurrence_forward_kernel(const RecurrenceForward op, const Tensor transposed) {
    SHARED(exchange, Exchange);
    const int64_t width = op.shape.width;
    const int col = (int)threadIdx.x * CHUNK;
    float *carried = op.carried != nullptr ? op.carried + blockIdx.x * width : nullptr;
    const Chunk bias = load_floats(op.bias, width, col);
    Chunk state = carried != nullptr ? load_floats(carried, width, col) : Chunk{};
    for (int64_t position = 0; position < op.shape.length; position++) {
        const int64_t token = blockIdx.x * op.shape.length + position;
        const Chunk drive = load(row_of(op.product, token), col);
        const Chunk gate = load(row_of(op.gate, token), col);
        const Chunk fed_back = recurrence_continues(&op, blockIdx.x, position)
                                   ? feed_back(exchange, transposed, state)
                                   : Chunk{};
        Chunk sums;
        const Chunk out = chunk_of(recurrence_is_narrow(&op), [&](bool narrow, int i) {
            const Recurrent step =
                recur(narrow, op.shape.squash, fed_back.at[i], drive.at[i], bias.at[i], gate.at[i]);
            sums.at[i] = step.sum;
            state.at[i] = step.state;
            return step.out;
        });
        store(row_of(op.sums, token), col, sums);
        write_row(with_block_at(op.out, token), [&](int, bool) { return out; });
    }
    if (carried != nullptr) {
        store_floats(carried, width, col, state);
    }
}

// Leaves each sequence's part of the bias's gradient in `bias_parts`.
ROW_KERNEL recurrence_backward_kernel(const RecurrenceBackward op, const Tensor matrix,
                                      float *bias_parts) {
    SHARED(exchange, Exchange);
    const RecurrenceForward &forward = op.forward;
    const int64_t length = forward.shape.length;
    const int col = (int)threadIdx.x * CHUNK;
    Chunk d_sums = {};
    Chunk d_bias = {};
    store(row_of(op.previous, blockIdx.x * length), col, Chunk{});
    for (int64_t position = length - 1; position >= 0; position--) {
        const int64_t token = blockIdx.x * length + position;
        const Chunk d_out = load(row_of(op.product, token), col);
        const Chunk gate = load(row_of(forward.gate, token), col);
        const Chunk sums = load(row_of(forward.sums, token), col);
        const bool passes = recurrence_continues(&forward, blockIdx.x, position + 1);
        const Chunk fed_back = passes ? feed_back(exchange, matrix, d_sums) : Chunk{};
        Chunk state;
        Chunk d_gate;
        d_sums = chunk_of(recurrence_is_narrow(&forward), [&](bool narrow, int i) {
            const RecurrentGradient step = recur_backward(
                narrow, forward.shape.squash, fed_back.at[i], d_out.at[i], sums.at[i], gate.at[i]);
            state.at[i] = step.state;
            d_gate.at[i] = step.d_gate;
            return step.d_sum;
        });
        d_bias = d_bias + d_sums;
        store(row_of(op.d_sums, token), col, d_sums);
        store(row_of(op.d_gate, token), col, d_gate);
        if (position < length - 1) {
            store(row_of(op.previous, token + 1), col, passes ? state : Chunk{});
        }
    }
    store_floats(bias_parts + blockIdx.x * matrix.cols, matrix.cols, col, d_bias);
}

// A block for each row of `to`. Both are square.
ROW_KERNEL transpose_kernel(const Tensor from, const Tensor to) {
    sweep(to.cols, [&](int col) {
        if (col < to.cols) {
            store(row_of(to, blockIdx.x), col,
                  chunk_of([&](int i) { return float_row(from, col + i)[blockIdx.x]; }));
        }
    });
}

// Room for the weight in the format of the arithmetic.
static Tensor matrix_in(const RecurrenceScratch *scratch, const RecurrenceForward *op) {
    Tensor matrix = tensor_of_floats(scratch->matrix, op->shape.width, op->shape.width);
    matrix.format = op->sums.format;
    return matrix;
}

// A kernel gets the matrix instead of the weight, which is described in the host's memory.
static RecurrenceForward without_weight(RecurrenceForward op) {
    op.weight = nullptr;
    return op;
}

void cuda_recurrence_forward(Backend *backend, const RecurrenceForward *op,
                             const RecurrenceScratch *scratch) {
    const int64_t width = op->shape.width;
    const Tensor transposed = matrix_in(scratch, op);
    count_launch(backend, op->weight->master, transposed);
    launch_rows(transpose_kernel, backend, width, width, op->weight->master, transposed);
    count_launch(backend, transposed, op->product, op->gate, op->sums, op->out);
    launch_rows(recurrence_forward_kernel, backend, op->shape.sequences, slice_count(width) * width,
                without_weight(*op), transposed);
}

void cuda_recurrence_backward(Backend *backend, const RecurrenceBackward *op,
                              const RecurrenceScratch *scratch) {
    const RecurrenceShape &shape = op->forward.shape;
    const Tensor matrix = matrix_in(scratch, &op->forward);
    cuda_copy(backend, &op->forward.weight->master, &matrix);
    RecurrenceBackward given = *op;
    given.forward = without_weight(op->forward);
    count_launch(backend, matrix, op->forward.gate, op->forward.sums, op->product, op->d_sums,
                 op->d_gate, op->previous);
    launch_rows(recurrence_backward_kernel, backend, shape.sequences,
                slice_count(shape.width) * shape.width, given, matrix, scratch->bias_parts);
    if (op->d_bias != nullptr) {
        cuda_add_parts(backend, scratch->bias_parts, shape.sequences, shape.width, op->d_bias);
    }
}
