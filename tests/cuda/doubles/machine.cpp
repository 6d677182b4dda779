// The runtime's calls about errors, the driver and the cards, and the dlopen that finds the doubles
// of NVIDIA's libraries in the program itself.

#include "cuda/doubles/device.h"

#include <cublasLt.h>
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

namespace doubles {
namespace {

cudaError_t last_error = cudaSuccess;

thread_local bool has_context; // once it has selected a card

int setting(const char *name, int fallback) {
    const char *text = getenv(name);
    return text != nullptr ? atoi(text) : fallback;
}

cudaError_t check_card(int index) {
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess) {
        return error;
    }
    return index >= 0 && index < count ? cudaSuccess : report(cudaErrorInvalidDevice);
}

} // namespace

thread_local int current_card;

bool call_fails() {
    return pretend_machine.failing_call > 0 && --pretend_machine.failing_call == 0;
}

cudaError_t report(cudaError_t error) {
    return last_error = error;
}

} // namespace doubles

using namespace doubles;

PretendMachine pretend_machine = {
    CUDART_VERSION,
    setting("OCTET_EMULATOR_CARDS", 1),
    setting("OCTET_EMULATOR_CAPABILITY", 89),
    static_cast<size_t>(setting("OCTET_EMULATOR_MEGABYTES", 24 << 10)) << 20,
    LIBRARY_DOUBLE,
    LIBRARY_DOUBLE,
    0,
    setting("OCTET_EMULATOR_LOSE", 0),
    false,
    1,
    EPILOGUES_RIGHT,
    ATTENTION_RIGHT,
};
DoubleCounts double_counts;

// The linker's --wrap sends every dlopen of the program's own here.
extern "C" void *__real_dlopen(const char *name, int flags);
extern "C" void *__wrap_dlopen(const char *name, int flags) {
    if (strcmp(name, "libcuda.so.1") == 0) {
        return pretend_machine.driver_version > 0 ? __real_dlopen(nullptr, flags) : nullptr;
    }
    const bool is_nccl = strstr(name, "libnccl") != nullptr;
    const LibraryChoice choice = is_nccl ? pretend_machine.nccl : pretend_machine.cublaslt;
    if (choice == LIBRARY_REAL) {
        return __real_dlopen(name, flags);
    }
    const std::string known =
        is_nccl ? "libnccl.so.2" : "libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR);
    return choice == LIBRARY_DOUBLE && name == known ? __real_dlopen(nullptr, flags) : nullptr;
}

cudaError_t cudaGetLastError() {
    return std::exchange(last_error, cudaSuccess);
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorStreamCaptureUnsupported:
        return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureIsolation: return "dependency created on uncaptured work";
    default: return "unknown error";
    }
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = pretend_machine.driver_version;
    return cudaSuccess;
}

// A driver runs the toolkits of its own major version. A failure leaves the count unwritten.
cudaError_t cudaGetDeviceCount(int *count) {
    if (pretend_machine.driver_version / 1000 < CUDART_VERSION / 1000) {
        return report(cudaErrorInsufficientDriver);
    }
    if (pretend_machine.cards == 0 || call_fails()) {
        return report(cudaErrorNoDevice);
    }
    *count = pretend_machine.cards;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
    const cudaError_t error = check_card(index);
    current_card = error == cudaSuccess ? index : current_card;
    has_context |= error == cudaSuccess;
    return error;
}

cudaError_t cudaGetDevice(int *index) {
    *index = current_card;
    return cudaSuccess;
}

// A card's context is its index plus one.
CUresult cuCtxGetCurrent(CUcontext *context) {
    *context =
        reinterpret_cast<CUcontext>(static_cast<intptr_t>(has_context ? current_card + 1 : 0));
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    has_context = context != nullptr;
    current_card = has_context ? static_cast<int>(reinterpret_cast<intptr_t>(context)) - 1 : 0;
    return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int index) {
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "emulated GPU");
    properties->uuid.bytes[0] = static_cast<char>(index);
    properties->major = pretend_machine.capability / 10;
    properties->minor = pretend_machine.capability % 10;
    properties->totalGlobalMem = pretend_machine.memory_bytes;
    return check_card(index);
}
