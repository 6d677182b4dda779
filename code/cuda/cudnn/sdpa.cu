// sdpa.h, through cuDNN's C++ front end. It has no kernels, so the host's compiler builds it.

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include "cuda/cudnn/sdpa.h"

extern "C" {
#include "cuda/runtime/library.h"
}

#include <list>

namespace fe = cudnn_frontend;

void *fe::cudnn_dlhandle; // where the front end looks for cuDNN's functions

struct SdpaPlan {
    SdpaShape shape;
    fe::graph::Graph graph;
};

struct Sdpa {
    cudnnHandle_t handle;
    int capability;
    std::list<SdpaPlan> plans;
};

namespace {

using Attributes = fe::graph::Tensor_attributes;
using Node = std::shared_ptr<Attributes>;

// It has every function that is called. libcudnn.so.9 only forwards to it, and aborts without it.
constexpr const char *LIBRARY = "libcudnn_graph.so.9";

// The graph's names for the parts of SdpaMemory.
enum Uid {
    FIRST_TENSOR = 1,
    FIRST_OFFSETS = FIRST_TENSOR + SDPA_TENSORS,
    QUERY_COUNTS = FIRST_OFFSETS + SDPA_TENSORS,
    KEY_COUNTS,
    NULL_SCORES,
};

Node add_list(SdpaPlan &plan, int uid, int64_t count, fe::DataType_t type) {
    return plan.graph.tensor(Attributes()
                                 .set_uid(uid)
                                 .set_dim({count, 1, 1, 1})
                                 .set_stride({1, 1, 1, 1})
                                 .set_data_type(type));
}

// The dimensions are slot, head, token and channel. The offsets take the first stride's place.
Attributes &lay_out(SdpaPlan &plan, SdpaTensor which, Attributes &tensor) {
    const SdpaShape &shape = plan.shape;
    const int64_t width = sdpa_width(&shape, which);
    const int64_t stride = shape.strides[which];
    if (which == SDPA_LOG_SUMS) {
        tensor.set_data_type(fe::DataType_t::FLOAT);
    }
    return tensor.set_uid(FIRST_TENSOR + which)
        .set_dim({shape.slots, sdpa_heads(&shape, which), shape.length, width})
        .set_stride({shape.length * stride, width, stride, 1})
        .set_ragged_offset(
            add_list(plan, FIRST_OFFSETS + which, shape.slots + 1, fe::DataType_t::INT64));
}

Node add_input(SdpaPlan &plan, SdpaTensor which) {
    Attributes tensor;
    return plan.graph.tensor(lay_out(plan, which, tensor));
}

void keep_output(SdpaPlan &plan, SdpaTensor which, const Node &tensor) {
    lay_out(plan, which, tensor->set_output(true));
}

template <typename Options> Options causal_options(SdpaPlan &plan) {
    return Options()
        .set_attn_scale(plan.shape.scale)
        .set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT)
        .set_diagonal_band_right_bound(0)
        .set_padding_mask(true)
        .set_seq_len_q(add_list(plan, QUERY_COUNTS, plan.shape.slots, fe::DataType_t::INT32))
        .set_seq_len_kv(add_list(plan, KEY_COUNTS, plan.shape.slots, fe::DataType_t::INT32));
}

// The null slot is what cuDNN calls a sink token.
void add_forward(SdpaPlan &plan) {
    auto options = causal_options<fe::graph::SDPA_attributes>(plan).set_generate_stats(true);
    if (plan.shape.null_slot) {
        options.set_sink_token(plan.graph.tensor(Attributes()
                                                     .set_uid(NULL_SCORES)
                                                     .set_dim({1, plan.shape.heads, 1, 1})
                                                     .set_stride({plan.shape.heads, 1, 1, 1})
                                                     .set_data_type(fe::DataType_t::FLOAT)));
    }
    const auto [out, log_sums] = plan.graph.sdpa(add_input(plan, SDPA_Q), add_input(plan, SDPA_K),
                                                 add_input(plan, SDPA_V), options);
    keep_output(plan, SDPA_OUT, out);
    keep_output(plan, SDPA_LOG_SUMS, log_sums);
}

// The sink is already in O and the log sums. It would serve only for a gradient of its own, and
// before cuDNN 9.26 that reads out of bounds. Nor is max_total_seq_len set: with grouped heads, it
// makes the workspace grow with the strides of dK and dV.
void add_backward(SdpaPlan &plan) {
    const auto [dq, dk, dv] = plan.graph.sdpa_backward(
        add_input(plan, SDPA_Q), add_input(plan, SDPA_K), add_input(plan, SDPA_V),
        add_input(plan, SDPA_OUT), add_input(plan, SDPA_D_OUT), add_input(plan, SDPA_LOG_SUMS),
        causal_options<fe::graph::SDPA_backward_attributes>(plan).set_deterministic_algorithm(
            true));
    keep_output(plan, SDPA_DQ, dq);
    keep_output(plan, SDPA_DK, dk);
    keep_output(plan, SDPA_DV, dv);
}

Status status_of(fe::error_t error) {
    return error.is_good() ? STATUS_OK : FAILED("%s", error.get_message().c_str());
}

Status status_of(const char *function, cudnnStatus_t status) {
    return status == CUDNN_STATUS_SUCCESS
               ? STATUS_OK
               : FAILED("%s: %s", function, fe::detail::get_error_string(status));
}

// Given the card's capability, and with plans that outlive every capture, the front end has no
// need of a shared libcudart. The heuristic's first choice involves no timing, so it repeats.
Status build(const Sdpa &sdpa, SdpaPlan &plan) {
    const bool is_bf16 = plan.shape.format == FORMAT_BF16;
    plan.graph.set_io_data_type(is_bf16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT)
        .set_sm_version(sdpa.capability)
        .set_cuda_graph_retention(fe::CudaGraphRetention_t::NONE);
    (plan.shape.backward ? add_backward : add_forward)(plan);
    return status_of(plan.graph.build(sdpa.handle, {fe::HeurMode_t::A}));
}

// No exception may reach a caller in C.
template <typename Call> Status guarded(Call call) {
    try {
        return call();
    } catch (const std::exception &error) {
        return FAILED("%s", error.what());
    }
}

} // namespace

Status sdpa_load(int *version) {
    static void *const library = fe::cudnn_dlhandle = library_open(LIBRARY);
    *version = 0;
    if (library == nullptr) {
        return FAILED("cannot load %s; install cuDNN, or add its folder to LD_LIBRARY_PATH",
                      LIBRARY);
    }
    return guarded([&] {
        *version = static_cast<int>(fe::detail::get_backend_version());
        return STATUS_OK;
    });
}

Status sdpa_open(cudaStream_t stream, int capability, Sdpa **sdpa) {
    return guarded([&] {
        std::unique_ptr<Sdpa, void (*)(Sdpa *)> opened(new Sdpa{nullptr, capability, {}},
                                                       sdpa_close);
        cudnnHandle_t handle;
        TRY(status_of("cudnnCreate", fe::detail::create_handle(&handle)));
        opened->handle = handle;
        TRY(status_of("cudnnSetStream", fe::detail::set_stream(handle, stream)));
        *sdpa = opened.release();
        return STATUS_OK;
    });
}

void sdpa_close(Sdpa *sdpa) {
    sdpa->plans.clear();
    if (sdpa->handle != nullptr) {
        guarded(
            [&] { return status_of("cudnnDestroy", fe::detail::destroy_handle(sdpa->handle)); });
    }
    delete sdpa;
}

Status sdpa_plan(Sdpa *sdpa, const SdpaShape *shape, const SdpaPlan **plan,
                 size_t *workspace_bytes) {
    return guarded([&] {
        SdpaPlan &added = sdpa->plans.emplace_back();
        added.shape = *shape;
        TRY(build(*sdpa, added));
        int64_t bytes = 0;
        TRY(status_of(added.graph.get_workspace_size(bytes)));
        *plan = &added;
        *workspace_bytes = static_cast<size_t>(bytes);
        return STATUS_OK;
    });
}

Status sdpa_run(Sdpa *sdpa, const SdpaPlan *plan, const SdpaMemory *memory) {
    return guarded([&] {
        std::unordered_map<int64_t, void *> pointers = {{QUERY_COUNTS, memory->lengths},
                                                        {KEY_COUNTS, memory->lengths}};
        for (int which = 0; which < sdpa_tensor_count(&plan->shape); which++) {
            pointers[FIRST_TENSOR + which] = memory->tensors[which];
            pointers[FIRST_OFFSETS + which] = memory->offsets[which];
        }
        if (plan->shape.null_slot && !plan->shape.backward) {
            pointers[NULL_SCORES] = memory->null_scores;
        }
        return status_of(plan->graph.execute(sdpa->handle, pointers, memory->workspace));
    });
}
