// code/cuda/cudnn/sdpa.h. Whatever that header rules out aborts. It rounds where the front end's
// graph does: dS after the scale, and with grouped heads each query head's dK and dV.

#include "cuda/cudnn/sdpa.h"
#include "base/size.h"
#include "cuda/doubles/device.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <list>
#include <memory>
#include <vector>

using namespace doubles;

struct SdpaPlan {
    SdpaShape shape;
    size_t workspace_bytes;
};

struct Sdpa {
    cudaStream_t stream;
    std::list<SdpaPlan> plans;
    std::shared_ptr<bool> is_open = std::make_shared<bool>(true);
};

namespace {

Handles<Sdpa> handles;

bool behaves(AttentionChoice choice) {
    return pretend_machine.attention == choice;
}

// What cuDNN 9.19 asks for on an H100, to within a few kilobytes.
size_t workspace_for(const SdpaShape &shape) {
    const int64_t scores = round_up(shape.length, 64) * round_up(shape.length, 128);
    const int64_t parts = shape.heads > shape.kv_heads ? 2 * shape.length * shape.width : 0;
    const int64_t head_bytes = shape.backward ? 2 * (scores + parts) + 4 * shape.length : 0;
    return shape.slots * (shape.heads * head_bytes + 400) * (behaves(ATTENTION_GREEDY) ? 1000 : 1);
}

size_t element_bytes(SdpaTensor which) {
    return which == SDPA_LOG_SUMS ? 4 : 2;
}

void check_pointer(const void *pointer, size_t bytes) {
    if (reinterpret_cast<uintptr_t>(pointer) % 16 != 0 || !on_device(pointer, bytes)) {
        fault("cuDNN was given %zu bytes that are misaligned, or not on the device", bytes);
    }
}

void check_slots(const SdpaShape &shape, const SdpaMemory &memory) {
    for (int64_t slot = 0; slot < shape.slots; slot++) {
        const int64_t length = memory.lengths[slot];
        const bool follows_empty = slot > 0 && memory.lengths[slot - 1] == 0;
        if (length < (slot == 0) || length > (follows_empty ? 0 : shape.length)) {
            fault("slot %ld of cuDNN's batch has %ld tokens", slot, length);
        }
        for (int i = 0; i < sdpa_tensor_count(&shape); i++) {
            const auto which = static_cast<SdpaTensor>(i);
            const int64_t *offset = memory.offsets[which] + slot;
            const int64_t stride = shape.strides[which];
            const int64_t row = sdpa_heads(&shape, which) * sdpa_width(&shape, which);
            const int64_t end = offset[0] + (length - 1) * stride + row;
            if (offset[0] < 0 || offset[0] % stride != 0 ||
                offset[0] + length * stride > offset[1] ||
                (length > 0 && !on_device(memory.tensors[which], end * element_bytes(which)))) {
                fault("slot %ld of cuDNN's tensor %d is out of place", slot, i);
            }
        }
    }
}

using Matrix = std::vector<float>; // [tokens, width]

// One document.
struct Slot {
    const SdpaShape &shape;
    const SdpaMemory &memory;
    int64_t index, length;

    char *address(SdpaTensor which, int64_t head, int64_t at) const {
        const int64_t width = sdpa_width(&shape, which);
        const int64_t element = memory.offsets[which][index] + at / width * shape.strides[which] +
                                head * width + at % width;
        return static_cast<char *>(memory.tensors[which]) + element * element_bytes(which);
    }

    Format format_of(SdpaTensor which) const {
        return which == SDPA_LOG_SUMS ? FORMAT_FP32 : shape.format;
    }

    Matrix read(SdpaTensor which, int64_t head) const {
        Matrix values(length * sdpa_width(&shape, which));
        for (size_t at = 0; at < values.size(); at++) {
            uint32_t code = 0;
            memcpy(&code, address(which, head, at), element_bytes(which));
            values[at] = format_decode(format_of(which), code);
        }
        return values;
    }

    void write(SdpaTensor which, int64_t head, const Matrix &values) const {
        for (size_t at = 0; at < values.size(); at++) {
            const uint32_t code = format_from_float(format_of(which), values[at]);
            memcpy(address(which, head, at), &code, element_bytes(which));
        }
    }

    float dot(const Matrix &a, int64_t i, const Matrix &b, int64_t j) const {
        float sum = 0;
        for (int64_t c = 0; c < shape.width; c++) {
            sum += a[i * shape.width + c] * b[j * shape.width + c];
        }
        return sum;
    }

    void add(Matrix &sums, int64_t i, float weight, const Matrix &rows, int64_t j) const {
        const float rounded = format_round(shape.format, weight);
        for (int64_t c = 0; c < shape.width; c++) {
            sums[i * shape.width + c] += rounded * rows[j * shape.width + c];
        }
    }

    // A wrong library loses one pair of one head: the last query and its own key.
    bool loses(AttentionChoice fault, int64_t head, int64_t i, int64_t j) const {
        return behaves(fault) && head == shape.heads - 1 && i == length - 1 && j == i;
    }

    void forward(int64_t head) const {
        const int64_t kv_head = head / (shape.heads / shape.kv_heads);
        const Matrix q = read(SDPA_Q, head), k = read(SDPA_K, kv_head), v = read(SDPA_V, kv_head);
        const float null_score = shape.null_slot ? memory.null_scores[head] : -INFINITY;
        Matrix out(q.size()), log_sums(length), scores(length);
        for (int64_t i = 0; i < length; i++) {
            float top = null_score;
            for (int64_t j = 0; j <= i; j++) {
                scores[j] = dot(q, i, k, j) * shape.scale;
                top = std::max(top, scores[j]);
            }
            float total = expf(null_score - top);
            for (int64_t j = 0; j <= i; j++) {
                const float weight = expf(scores[j] - top);
                total += weight;
                add(out, i, loses(ATTENTION_WRONG_OUT, head, i, j) ? 0 : weight, v, j);
            }
            for (int64_t c = 0; c < shape.width; c++) {
                out[i * shape.width + c] /= total;
            }
            log_sums[i] = top + logf(total) + (loses(ATTENTION_WRONG_SUMS, head, i, i) ? 0.01F : 0);
        }
        write(SDPA_OUT, head, out);
        write(SDPA_LOG_SUMS, head, log_sums);
    }

    void backward(int64_t kv_head) const {
        const int64_t group = shape.heads / shape.kv_heads;
        const Matrix k = read(SDPA_K, kv_head), v = read(SDPA_V, kv_head);
        Matrix dk(k.size()), dv(k.size());
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
            const Matrix q = read(SDPA_Q, head), d_out = read(SDPA_D_OUT, head);
            const Matrix out = read(SDPA_OUT, head), log_sums = read(SDPA_LOG_SUMS, head);
            Matrix dq(k.size()), dk_part(k.size()), dv_part(k.size());
            for (int64_t i = 0; i < length; i++) {
                const float delta = dot(d_out, i, out, i);
                for (int64_t j = 0; j <= i; j++) {
                    const float p = expf(dot(q, i, k, j) * shape.scale - log_sums[i]);
                    const float ds = p * (dot(d_out, i, v, j) - delta) * shape.scale;
                    add(dv_part, j, p, d_out, i);
                    add(dk_part, j, loses(ATTENTION_WRONG_GRADIENT, head, i, j) ? 0 : ds, q, i);
                    add(dq, i, ds, k, j);
                }
            }
            write(SDPA_DQ, head, dq);
            for (size_t at = 0; at < dk.size(); at++) {
                dk[at] += format_round(shape.format, dk_part[at]);
                dv[at] += format_round(shape.format, dv_part[at]);
            }
        }
        write(SDPA_DK, kv_head, dk);
        write(SDPA_DV, kv_head, dv);
    }
};

void compute(const SdpaPlan &plan, const SdpaMemory &memory) {
    static int backward_passes;
    const SdpaShape &shape = plan.shape;
    check_slots(shape, memory);
    memset(memory.workspace, 0xff, plan.workspace_bytes);
    for (int64_t index = 0; index < shape.slots; index++) {
        const Slot slot = {shape, memory, index, memory.lengths[index]};
        for (int64_t head = 0; head < (shape.backward ? shape.kv_heads : shape.heads); head++) {
            shape.backward ? slot.backward(head) : slot.forward(head);
        }
        double_counts.attended_queries += slot.length;
    }
    if (behaves(ATTENTION_UNREPEATABLE) && shape.backward) {
        const Slot first = {shape, memory, 0, 1};
        *first.address(SDPA_DV, 0, 0) ^= static_cast<char>(backward_passes++ % 2);
    }
}

} // namespace

Status sdpa_load(int *version) {
    *version = behaves(ATTENTION_MISSING) ? 0 : behaves(ATTENTION_OLD) ? 91701 : 99605;
    return *version > 0 ? STATUS_OK : FAILED("cannot load libcudnn_graph.so.9");
}

Status sdpa_open(cudaStream_t stream, int capability, Sdpa **sdpa) {
    if (spoils_capture() || capability != pretend_machine.capability ||
        behaves(ATTENTION_MISSING)) {
        fault("cuDNN was opened during a capture, for another card, or without being loaded");
    }
    handles.create(sdpa, {stream, {}});
    return STATUS_OK;
}

void sdpa_close(Sdpa *sdpa) {
    *handles[sdpa].is_open = false;
    handles.destroy(sdpa);
}

Status sdpa_plan(Sdpa *sdpa, const SdpaShape *shape, const SdpaPlan **plan,
                 size_t *workspace_bytes) {
    if (spoils_capture()) {
        fault("cuDNN was asked for a plan during a capture");
    }
    if (shape->slots < 1 || shape->length < 2 || shape->heads % shape->kv_heads != 0 ||
        (shape->format != FORMAT_BF16 && shape->format != FORMAT_FP16)) {
        fault("cuDNN cannot take this shape or format");
    }
    for (int i = 0; i < sdpa_tensor_count(shape); i++) {
        const auto which = static_cast<SdpaTensor>(i);
        if (shape->strides[i] < sdpa_heads(shape, which) * sdpa_width(shape, which) ||
            (which != SDPA_LOG_SUMS && shape->strides[i] % 8 != 0)) {
            fault("cuDNN cannot take the stride of tensor %d", i);
        }
    }
    double_counts.attention_plans++;
    const int family = pretend_machine.capability / 10;
    if (behaves(ATTENTION_REFUSED) || (shape->backward && (family == 8 || family == 12))) {
        return FAILED("No valid engine configs\n{\"engineId\":6}");
    }
    *workspace_bytes = workspace_for(*shape);
    *plan = &handles[sdpa].plans.emplace_back(SdpaPlan{*shape, *workspace_bytes});
    return STATUS_OK;
}

Status sdpa_run(Sdpa *sdpa, const SdpaPlan *plan, const SdpaMemory *memory) {
    const SdpaShape &shape = plan->shape;
    for (int which = 0; which < sdpa_tensor_count(&shape); which++) {
        check_pointer(memory->tensors[which], 1);
        check_pointer(memory->offsets[which], (shape.slots + 1) * sizeof(int64_t));
    }
    check_pointer(memory->lengths, shape.slots * sizeof(int32_t));
    check_pointer(memory->null_scores, shape.heads * sizeof(float));
    check_pointer(memory->workspace, plan->workspace_bytes);
    if (behaves(ATTENTION_FAILING)) {
        return FAILED("CUDNN_STATUS_EXECUTION_FAILED");
    }
    submit(handles[sdpa].stream, [plan, given = *memory, is_open = handles[sdpa].is_open] {
        if (!*is_open) {
            fault("cuDNN's kernels were freed before they ran");
        }
        compute(*plan, given);
    });
    return STATUS_OK;
}
