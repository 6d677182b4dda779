// Runs one block. The lanes of a warp take turns, each until its next stop: a warp operation, a
// barrier or the kernel's end. After a warp operation they go round again; otherwise the next warp
// has its turn. All must stop at the same place, so nothing can wait for ever.

#include "emulator/fibre.h"
#include "emulator/machine.h"

#include <algorithm>
#include <cstdio>
#include <string>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {

unsigned running_thread;

namespace {

constexpr unsigned MOST_THREADS = 1024;

struct Stop {
    WarpOperation *operation; // null at a barrier and at the end
    Site site;

    bool operator!=(const Stop &other) const {
        return operation != other.operation || site.line != other.site.line;
    }
};

const Stop KERNEL_END = {nullptr, {"", 0}};

struct Thread {
    Fibre fibre;
    uint3 index;
};

Thread threads[MOST_THREADS];
Fibre host;
const EmulatorLaunch *running_launch;

// The warp whose turn it is.
struct {
    unsigned first_thread, lanes;
    unsigned order[WARP_LANES];
    unsigned turn; // the place in `order` of the running lane
    Stop stop;     // of the first lane in the order
    void *operands[WARP_LANES];
} warp;

std::string describe(const Stop &stop) {
    if (stop.site.line == 0) {
        return "has left the kernel";
    }
    return std::string("waits at ") + stop.site.file + ":" + std::to_string(stop.site.line);
}

[[noreturn]] __attribute__((noinline)) void diverged(Stop one, Stop other) {
    fault("divergence: one thread %s, and another %s", describe(one).c_str(),
          describe(other).c_str());
}

void give_turn(Fibre *from, unsigned turn) {
    warp.turn = turn;
    running_thread = warp.first_thread + warp.order[turn];
    threadIdx = threads[running_thread].index;
    fibre_switch(from, &threads[running_thread].fibre);
}

// The last lane has stopped.
__attribute__((noinline)) void end_round(Fibre *self) {
    count_bank_conflicts();
    if (warp.stop.operation == nullptr) {
        fibre_switch(self, &host);
        return;
    }
    if (warp.lanes != WARP_LANES) {
        fault("a warp of only %u lanes %s", warp.lanes, describe(warp.stop).c_str());
    }
    warp.stop.operation(warp.operands);
    give_turn(self, 0);
}

inline void stop_at(Stop stop) {
    if (warp.turn == 0) {
        warp.stop = stop;
    } else if (stop != warp.stop) {
        diverged(warp.stop, stop);
    }
    Fibre *self = &threads[running_thread].fibre;
    if (warp.turn + 1 < warp.lanes) {
        give_turn(self, warp.turn + 1);
    } else {
        end_round(self);
    }
}

// A fibre serves the same thread of every block.
void serve() {
    for (;;) {
        running_launch->run_thread();
        if (has_pending_copies()) {
            fault("a thread left the kernel without waiting for its copies");
        }
        stop_at(KERNEL_END);
    }
}

Stop run_warp(unsigned first_thread, unsigned lanes) {
    warp.first_thread = first_thread;
    warp.lanes = lanes;
    arrange(warp.order, lanes);
    give_turn(&host, 0);
    return warp.stop;
}

// Returns the number of threads.
unsigned ready_threads() {
    unsigned count = 0;
    for (unsigned z = 0; z < blockDim.z; z++) {
        for (unsigned y = 0; y < blockDim.y; y++) {
            for (unsigned x = 0; x < blockDim.x; x++) {
                Thread &thread = threads[count++];
                thread.index = {x, y, z};
                if (thread.fibre.entry == nullptr) {
                    fibre_create(&thread.fibre, serve);
                }
            }
        }
    }
    return count;
}

} // namespace

void run_block(const EmulatorLaunch &launch) {
    running_launch = &launch;
    poison_shared_memory();
    const unsigned thread_count = ready_threads();
    const unsigned warps = (thread_count + WARP_LANES - 1) / WARP_LANES;
    Stop common;
    do {
        unsigned order[MOST_THREADS / WARP_LANES];
        arrange(order, warps);
        for (unsigned turn = 0; turn < warps; turn++) {
            const unsigned first = order[turn] * WARP_LANES;
            const Stop stop = run_warp(first, std::min<unsigned>(WARP_LANES, thread_count - first));
            if (turn > 0 && stop != common) {
                diverged(common, stop);
            }
            common = stop;
        }
    } while (common != KERNEL_END);
}

void block_barrier(Site site) {
    stop_at({nullptr, site});
}

void warp_operation(WarpOperation *operation, void *operands, Site site) {
    warp.operands[running_thread % WARP_LANES] = operands;
    stop_at({operation, site});
}

} // namespace emulator
