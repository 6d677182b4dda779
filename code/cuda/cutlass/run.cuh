// Launches a GemmUniversalAdapter that needs no workspace.
#pragma once

#include <cutlass/cutlass.h>

// NULL, or the reason that nothing was enqueued.
template <typename Gemm>
const char *run_gemm(const typename Gemm::Arguments &arguments, cudaStream_t stream) {
    cutlass::Status status = Gemm::can_implement(arguments);
    if (status == cutlass::Status::kSuccess && Gemm::get_workspace_size(arguments) > 0) {
        status = cutlass::Status::kErrorWorkspaceNull;
    }
    if (status == cutlass::Status::kSuccess) {
        Gemm gemm;
        status = gemm(arguments, nullptr, stream);
    }
    return status == cutlass::Status::kSuccess ? nullptr : cutlass::cutlassGetStatusString(status);
}
