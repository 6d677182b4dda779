// Shared memory: its contents, its banks, and the asynchronous copies into it.

#include "emulator/machine.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

namespace emulator {
namespace {

constexpr int POISON = 0xff; // NaN in every floating-point format
constexpr size_t MOST_STATIC_BYTES = 48 << 10;
constexpr size_t BANKS = 32, BANK_BYTES = 4;
constexpr size_t COPY_BYTES = 16;

// Each variable has a heap block of its own, so that AddressSanitizer guards its ends.
struct Variable {
    const void *declaration; // null for the dynamic memory, which comes first
    std::unique_ptr<char, decltype(&free)> memory;
    size_t bytes;
};

struct Access {
    uintptr_t address;
    size_t bytes;
};

struct Copy {
    void *shared;
    const void *global;
};

std::vector<Variable> variables;
std::vector<Access> accesses[WARP_LANES];
size_t most_accesses;                   // of any lane
std::vector<Copy> pending_copies[1024]; // by thread

void *add_variable(const void *declaration, size_t bytes) {
    void *memory = nullptr;
    if (posix_memalign(&memory, BANKS * BANK_BYTES, bytes) != 0) {
        fault("no memory for %zu shared bytes", bytes);
    }
    variables.push_back({declaration, {static_cast<char *>(memory), free}, bytes});
    size_t total = 0;
    for (const Variable &variable : variables) {
        total += variable.bytes;
    }
    if (total - variables[0].bytes > MOST_STATIC_BYTES ||
        total > emulator_settings.shared_bytes_limit) {
        fault("a block cannot have these %zu bytes of shared memory", total);
    }
    return memset(memory, POISON, bytes);
}

bool is_shared(uintptr_t address, size_t bytes) {
    return std::any_of(variables.begin(), variables.end(), [&](const Variable &variable) {
        const auto start = reinterpret_cast<uintptr_t>(variable.memory.get());
        return address >= start && address + bytes <= start + variable.bytes;
    });
}

// Lanes that are served together take a turn for each different word that they want of one bank.
int64_t extra_turns(size_t instruction, size_t first_lane, size_t lanes) {
    uintptr_t words[BANKS][WARP_LANES];
    int64_t counts[BANKS] = {};
    for (size_t lane = first_lane; lane < first_lane + lanes; lane++) {
        if (instruction >= accesses[lane].size()) {
            continue;
        }
        const Access access = accesses[lane][instruction];
        const uintptr_t last = (access.address + access.bytes - 1) / BANK_BYTES;
        for (uintptr_t word = access.address / BANK_BYTES; word <= last; word++) {
            uintptr_t *wanted = words[word % BANKS];
            int64_t &count = counts[word % BANKS];
            if (std::count(wanted, wanted + count, word) == 0) {
                wanted[count++] = word;
            }
        }
    }
    return std::max<int64_t>(*std::max_element(counts, counts + BANKS) - 1, 0);
}

// Accesses of 8 bytes are served by half warps, and those of 16 by quarters.
size_t lanes_served_together(size_t instruction) {
    size_t widest = BANK_BYTES;
    for (const std::vector<Access> &of_lane : accesses) {
        widest = std::max(widest, instruction < of_lane.size() ? of_lane[instruction].bytes : 0);
    }
    return BANKS * BANK_BYTES / widest;
}

} // namespace

void begin_shared_memory(size_t dynamic_bytes) {
    variables.clear();
    add_variable(nullptr, dynamic_bytes);
}

void poison_shared_memory() {
    for (const Variable &variable : variables) {
        memset(variable.memory.get(), POISON, variable.bytes);
    }
}

void *dynamic_shared_memory() {
    return variables[0].memory.get();
}

void *static_shared_memory(const void *declaration, size_t bytes) {
    for (const Variable &variable : variables) {
        if (variable.declaration == declaration) {
            return variable.memory.get();
        }
    }
    return add_variable(declaration, bytes);
}

void note_shared_access(unsigned lane, const void *address, size_t bytes) {
    const Access access = {reinterpret_cast<uintptr_t>(address), bytes};
    if ((access.address & (bytes - 1)) != 0 || !is_shared(access.address, bytes)) {
        fault("an access of %zu bytes is misaligned, or outside shared memory", bytes);
    }
    if (emulator_settings.count_bank_conflicts) {
        accesses[lane].push_back(access);
        most_accesses = std::max(most_accesses, accesses[lane].size());
    }
}

void count_bank_conflicts() {
    if (most_accesses == 0) {
        return;
    }
    for (size_t instruction = 0; instruction < most_accesses; instruction++) {
        const size_t lanes = lanes_served_together(instruction);
        for (size_t first = 0; first < WARP_LANES; first += lanes) {
            emulator_counts.bank_conflicts += extra_turns(instruction, first, lanes);
        }
        emulator_counts.shared_accesses++;
    }
    for (std::vector<Access> &of_lane : accesses) {
        of_lane.clear();
    }
    most_accesses = 0;
}

// A device may write at any time up to the wait. Spoiling the old bytes now and bringing the new
// ones only then shows a reader that is too late, and one that is too early.
void start_copy(void *shared, const void *global) {
    note_shared_access(running_thread % WARP_LANES, shared, COPY_BYTES);
    if (reinterpret_cast<uintptr_t>(global) % COPY_BYTES != 0) {
        fault("the source of a copy is misaligned");
    }
    memset(shared, POISON, COPY_BYTES);
    pending_copies[running_thread].push_back({shared, global});
}

void finish_copies() {
    for (const Copy &copy : pending_copies[running_thread]) {
        memcpy(copy.shared, copy.global, COPY_BYTES);
    }
    pending_copies[running_thread].clear();
}

bool has_pending_copies() {
    return !pending_copies[running_thread].empty();
}

} // namespace emulator
