// Chooses the kernels for an attention operation, and lays out their scratch memory.

#include "cuda/attention_problem.cuh"

namespace attention {
namespace {

constexpr int FIRST_FP8_CAPABILITY = 89;

Passes passes_for(const CudaAttention &device, const AttentionShape &shape) {
    const bool lacks_format =
        shape.format == FORMAT_FP32 ||
        (shape.format == FORMAT_E4M3 && device.capability < FIRST_FP8_CAPABILITY);
    return device.plain || lacks_format ? plain_passes(shape.head_width)
                                        : tensor_core_passes(shape.format, shape.head_width);
}

// A side with room for its tokens, and for rounded operands unless the format is fp32.
Side take_side(Arena *arena, const AttentionShape &shape, Role role, bool backward) {
    Side side = {};
    side.length = (int)(role == QUERIES ? shape.length : shape.past + shape.length);
    side.heads = (int)(role == QUERIES ? shape.heads : shape.kv_heads);
    const int64_t rows = shape.sequences * side.length;
    const int64_t columns = side.heads * shape.head_width;
    if (has_tokens(shape.format, role, backward)) {
        side.tokens = ARENA_TAKE(arena, Token, rows * side.heads);
    }
    const int operands = role == QUERIES && !backward ? 1 : OPERANDS;
    for (int operand = 0; operand < operands && shape.format != FORMAT_FP32; operand++) {
        void *codes = arena_take(arena, rows * columns, (size_t)format_bytes(shape.format));
        side.operands[operand] = {codes, shape.format, rows, columns, columns, {}, {}, {}};
    }
    return side;
}

// Tensors that need no rounding are read where they are.
void fill_side(const AttentionShape &shape, Side &side, Sources sources, cudaStream_t stream) {
    bool has_work = side.tokens != nullptr;
    for (int operand = 0; operand < OPERANDS; operand++) {
        Tensor &source = sources.operands[operand];
        if (shape.format == FORMAT_FP32 || source.format == shape.format) {
            side.operands[operand] = source;
            const bool makes_delta = operand == CARRIED && sources.log_sums != nullptr;
            source.data = makes_delta ? source.data : nullptr;
        }
        has_work = has_work || source.data != nullptr;
    }
    if (has_work) {
        pack_side(shape, side, sources, stream);
    }
}

// `backward` is null for the forward pass.
void run_tiled(const CudaAttention &device, const AttentionForward &op,
               const AttentionBackward *backward) {
    const AttentionShape &shape = op.shape;
    Arena arena = {static_cast<char *>(device.scratch), 0};
    Side queries = take_side(&arena, shape, QUERIES, backward != nullptr);
    Side keys = take_side(&arena, shape, KEYS, backward != nullptr);
    arena_reset(&arena); // others carve the same memory differently

    Sources query_sources = {{op.q, {}}, {}, nullptr};
    queries.results[CARRIED] = op.out;
    if (backward != nullptr) {
        query_sources = {{op.q, backward->d_out}, op.out, op.log_sums};
        queries.results[SCORING] = backward->dq;
        keys.results[SCORING] = backward->dk;
        keys.results[CARRIED] = backward->dv;
    }
    fill_side(shape, queries, query_sources, device.stream);
    fill_side(shape, keys, {{op.k, op.v}, {}, nullptr}, device.stream);

    const Passes passes = passes_for(device, shape);
    const Problem problem = {
        shape, {queries, keys}, queries.heads / keys.heads, op.starts, op.log_sums};
    (backward != nullptr ? passes.backward : passes.forward)(problem, device.stream);
}

cudaError_t prepare_width(int64_t head_width) {
    return first_error({plain_passes(head_width).prepare(),
                        tensor_core_passes(FORMAT_BF16, head_width).prepare(),
                        tensor_core_passes(FORMAT_FP16, head_width).prepare(),
                        tensor_core_passes(FORMAT_E4M3, head_width).prepare()});
}

} // namespace
} // namespace attention

cudaError_t cuda_attention_prepare(void) {
    return attention::first_error({attention::prepare_width(64), attention::prepare_width(128)});
}

size_t cuda_attention_scratch_bytes(const AttentionShape *largest, bool backward) {
    Arena counter = {};
    attention::take_side(&counter, *largest, attention::QUERIES, backward);
    attention::take_side(&counter, *largest, attention::KEYS, backward);
    return counter.used;
}

void cuda_attention_forward(const CudaAttention *device, const AttentionForward *op) {
    if (attention_is_elementwise(&op->shape)) {
        attention::elementwise_forward(*op, device->stream);
    } else {
        attention::run_tiled(*device, *op, nullptr);
    }
}

void cuda_attention_backward(const CudaAttention *device, const AttentionBackward *op) {
    if (attention_is_elementwise(&op->forward.shape)) {
        attention::elementwise_backward(*op, device->stream);
    } else {
        attention::run_tiled(*device, op->forward, op);
    }
}
