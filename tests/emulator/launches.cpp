// Checks launches against a device's limits, and runs their blocks one after another.

#include "emulator/machine.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <vector>

namespace emulator {
namespace {

constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;

EmulatorSubmit *submit_hook;
std::map<const void *, size_t> allowed_shared_bytes; // by kernel

EmulatorOrder order_from_environment() {
    const char *const names[EMULATOR_ORDERS] = {"ascending", "descending", "shuffled"};
    const char *name = getenv("OCTET_EMULATOR_ORDER");
    for (int order = 0; order < EMULATOR_ORDERS; order++) {
        if (name == nullptr || strcmp(name, names[order]) == 0) {
            return static_cast<EmulatorOrder>(order);
        }
    }
    fault("OCTET_EMULATOR_ORDER is %s, not ascending, descending or shuffled", name);
}

uint64_t volume(dim3 extent) {
    return uint64_t{extent.x} * extent.y * extent.z;
}

void check_extent(const char *what, dim3 extent, dim3 most, uint64_t most_volume) {
    if (volume(extent) == 0 || volume(extent) > most_volume || extent.x > most.x ||
        extent.y > most.y || extent.z > most.z) {
        fault("a device cannot launch a %s of %u x %u x %u", what, extent.x, extent.y, extent.z);
    }
}

} // namespace

void fault(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("emulator: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    abort();
}

void arrange(unsigned *numbers, unsigned count) {
    static std::minstd_rand generator; // NOLINT(cert-msc32-c,cert-msc51-cpp): runs must repeat
    std::iota(numbers, numbers + count, 0);
    if (emulator_settings.order == EMULATOR_DESCENDING) {
        std::reverse(numbers, numbers + count);
    } else if (emulator_settings.order == EMULATOR_SHUFFLED) {
        std::shuffle(numbers, numbers + count, generator);
    }
}

cudaError_t allow_shared_bytes(const void *kernel, size_t bytes) {
    if (bytes > emulator_settings.shared_bytes_limit) {
        return cudaErrorInvalidValue;
    }
    allowed_shared_bytes[kernel] = bytes;
    return cudaSuccess;
}

void submit(const void *kernel, EmulatorLaunch launch) {
    const LaunchShape shape = launch.shape;
    check_extent("grid", shape.grid, {INT32_MAX, 65535, 65535}, UINT64_MAX);
    check_extent("block", shape.block, {1024, 1024, 64}, 1024);
    const size_t allowed =
        allowed_shared_bytes.try_emplace(kernel, DEFAULT_SHARED_BYTES).first->second;
    if (shape.shared_bytes > allowed) {
        fault("a launch asks for %zu bytes of shared memory, but its kernel is allowed %zu",
              shape.shared_bytes, allowed);
    }
    if (submit_hook != nullptr) {
        submit_hook(new EmulatorLaunch(std::move(launch)), shape.stream);
    } else {
        emulator_run(&launch);
    }
}

} // namespace emulator

EmulatorSettings emulator_settings = {emulator::order_from_environment(), 99 << 10, false, true};
EmulatorCounts emulator_counts;

void emulator_set_submit(EmulatorSubmit *submit) {
    emulator::submit_hook = submit;
}

void emulator_run(const EmulatorLaunch *launch) {
    emulator_counts.launches++;
    gridDim = launch->shape.grid;
    blockDim = launch->shape.block;
    emulator::begin_shared_memory(launch->shape.shared_bytes);
    std::vector<unsigned> blocks(emulator::volume(gridDim));
    emulator::arrange(blocks.data(), static_cast<unsigned>(blocks.size()));
    for (const unsigned block : blocks) {
        blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y,
                    block / gridDim.x / gridDim.y};
        emulator::run_block(*launch);
    }
}

const uint64_t *emulator_argument_words(const EmulatorLaunch *launch, size_t *count) {
    *count = launch->argument_words.size();
    return launch->argument_words.data();
}

void emulator_free(EmulatorLaunch *launch) {
    delete launch;
}
