// The runtime's calls about errors, the driver and the cards.

#include "cuda/doubles/device.h"

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace doubles {
namespace {

cudaError_t last_error = cudaSuccess;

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
    1,
    setting("OCTET_EMULATOR_CAPABILITY", 89),
    static_cast<size_t>(setting("OCTET_EMULATOR_MEGABYTES", 24 << 10)) << 20,
    CUBLASLT_DOUBLE,
    0,
};
DoubleCounts double_counts;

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
    return check_card(index);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int index) {
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "emulated GPU");
    properties->major = pretend_machine.capability / 10;
    properties->minor = pretend_machine.capability % 10;
    properties->totalGlobalMem = pretend_machine.memory_bytes;
    return check_card(index);
}
