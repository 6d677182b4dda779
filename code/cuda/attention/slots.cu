#include "cuda/attention/slots.h"

#include "base/size.h"
#include "cuda/runtime/launch.cuh"

namespace {

constexpr int FILL_THREADS = 512;
constexpr int GAP_THREADS = 128;
constexpr int GAP_TOKENS = 16; // for a block

struct Documents {
    const int32_t *starts;
    int tokens, length;
    int shift; // 1 if a query does not see itself

    __device__ bool begins_at(int token) const {
        return starts[token] == token % length;
    }

    __device__ bool ends_at(int token) const {
        return token + 1 == tokens || begins_at(token + 1);
    }

    // How many queries a slot would take from the document that ends here; 0 if none does.
    __device__ int queries_ending_at(int token) const {
        return ends_at(token) ? token % length - starts[token] + 1 - shift : 0;
    }
};

Documents documents_of(const AttentionForward &op) {
    const AttentionShape &shape = op.shape;
    return {op.starts, (int)(shape.sequences * shape.length), (int)shape.length,
            shape.sees_self ? 0 : 1};
}

__device__ void set_offsets(const SdpaShape &shape, const SdpaMemory &memory, int slot,
                            int first_query, int first_key) {
#pragma unroll
    for (int which = 0; which < SDPA_TENSORS; which++) {
        const int first = sdpa_is_of_keys((SdpaTensor)which) ? first_key : first_query;
        memory.offsets[which][slot] = first * shape.strides[which];
    }
}

// One block. Each thread counts the documents that end in its run of tokens, and then places them.
__global__ void __launch_bounds__(FILL_THREADS)
    fill_slots(const Documents documents, const __grid_constant__ SdpaShape shape,
               const __grid_constant__ SdpaMemory memory, int32_t *served_sequences) {
    SHARED(counts, int[FILL_THREADS]);
    const int thread = (int)threadIdx.x;
    const int run = (documents.tokens + FILL_THREADS - 1) / FILL_THREADS;
    const int end = min((thread + 1) * run, documents.tokens);
    int count = 0;
    for (int token = thread * run; token < end; token++) {
        count += documents.queries_ending_at(token) > 0;
    }
    counts[thread] = count;
    __syncthreads();

    int slot = 0;
    int total = 0;
    for (int other = 0; other < FILL_THREADS; other++) {
        slot += other < thread ? counts[other] : 0;
        total += counts[other];
    }
    for (int token = thread * run; token < end && count > 0; token++) {
        const int queries = documents.queries_ending_at(token);
        if (queries > 0 && slot < shape.slots) {
            const int first_query = token + 1 - queries;
            set_offsets(shape, memory, slot, first_query, first_query - documents.shift);
            memory.lengths[slot] = queries;
        } else if (queries > 0 && slot == shape.slots) {
            *served_sequences = token / documents.length;
        }
        slot += queries > 0;
    }

    // cuDNN is never given a batch of nothing. What it makes of this pair lies in the gaps.
    if (total == 0 && thread == 0) {
        set_offsets(shape, memory, 0, 1, 0);
        memory.lengths[0] = 1;
    }
    const int filled = min(max(total, 1), (int)shape.slots);
    for (int empty = filled + thread; empty <= shape.slots; empty += FILL_THREADS) {
        set_offsets(shape, memory, empty, documents.tokens, documents.tokens);
        if (empty < shape.slots) {
            memory.lengths[empty] = 0;
        }
    }
    if (total <= shape.slots && thread == 0) {
        *served_sequences = documents.tokens / documents.length;
    }
    for (int head = thread; head < shape.heads; head += FILL_THREADS) {
        memory.null_scores[head] = 0;
    }
}

__device__ void zero_row(const SdpaShape &shape, const SdpaMemory &memory, SdpaTensor which,
                         int token) {
    const int64_t per_word = which == SDPA_LOG_SUMS ? 1 : 2;
    const int64_t words = sdpa_heads(&shape, which) * sdpa_width(&shape, which) / per_word;
    uint32_t *row =
        static_cast<uint32_t *>(memory.tensors[which]) + token * shape.strides[which] / per_word;
    for (int word = (int)threadIdx.x; word < words; word += GAP_THREADS) {
        row[word] = 0;
    }
}

// A document's first query sees only the null slot, and no query sees its last key.
__global__ void zero_gaps(const Documents documents, const __grid_constant__ SdpaShape shape,
                          const __grid_constant__ SdpaMemory memory) {
    const int first = (int)blockIdx.x * GAP_TOKENS;
    for (int token = first; token < min(first + GAP_TOKENS, documents.tokens); token++) {
        if (!shape.backward && documents.begins_at(token)) {
            zero_row(shape, memory, SDPA_OUT, token);
            zero_row(shape, memory, SDPA_LOG_SUMS, token);
        }
        if (shape.backward && documents.begins_at(token)) {
            zero_row(shape, memory, SDPA_DQ, token);
        }
        if (shape.backward && documents.ends_at(token)) {
            zero_row(shape, memory, SDPA_DK, token);
            zero_row(shape, memory, SDPA_DV, token);
        }
    }
}

} // namespace

void slots_fill(const AttentionForward *op, const SdpaShape *shape, const SdpaMemory *memory,
                int32_t *served_sequences, cudaStream_t stream) {
    launch(fill_slots, {1, FILL_THREADS, 0, stream}, documents_of(*op), *shape, *memory,
           served_sequences);
}

void slots_zero_gaps(const AttentionForward *op, const SdpaShape *shape, const SdpaMemory *memory,
                     cudaStream_t stream) {
    const Documents documents = documents_of(*op);
    const auto blocks = (unsigned)ceil_div(documents.tokens, GAP_TOKENS);
    launch(zero_gaps, {blocks, GAP_THREADS, 0, stream}, documents, *shape, *memory);
}
