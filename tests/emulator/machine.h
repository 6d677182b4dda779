// What the twins of CUDA's built-in functions ask of the emulator.
#pragma once

#include "cuda/runtime/launch_shape.h"
#include "emulator/emulator.h"

#include <functional>
#include <vector>

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

struct EmulatorLaunch {
    LaunchShape shape;
    std::function<void()> run_thread;
    std::vector<uint64_t> argument_words;
};

namespace emulator {

[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

// launches.cpp

void submit(const void *kernel, EmulatorLaunch launch);
cudaError_t allow_shared_bytes(const void *kernel, size_t bytes);

// The numbers below `count`, in the order of the settings.
void arrange(unsigned *numbers, unsigned count);

// block.cpp

// A place in the source. As a default argument, `{}` is the place of the call.
struct Site {
    const char *file;
    int line;
    Site(const char *in_file = __builtin_FILE(), int at_line = __builtin_LINE())
        : file(in_file), line(at_line) {
    }
};

extern unsigned running_thread; // its number within the block

void run_block(const EmulatorLaunch &launch);
void block_barrier(Site site);

// Waits until every lane has come with its operands, then calls `operation` once on them all.
using WarpOperation = void(void *const *operands_of_lane);
void warp_operation(WarpOperation *operation, void *operands, Site site);

// shared_memory.cpp

void begin_shared_memory(size_t dynamic_bytes); // for a new launch
void poison_shared_memory();                    // for a new block
void *dynamic_shared_memory();
void *static_shared_memory(const void *declaration, size_t bytes);

// Checks an access by a lane of the running warp, and keeps it for count_bank_conflicts.
void note_shared_access(unsigned lane, const void *address, size_t bytes);

// Takes the nth access of each lane since the last call as one instruction.
void count_bank_conflicts();

void start_copy(void *shared, const void *global);
void finish_copies();
bool has_pending_copies();

} // namespace emulator
