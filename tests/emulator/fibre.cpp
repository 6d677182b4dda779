#include "emulator/fibre.h"

#include "emulator/machine.h"

#include <sys/mman.h>

#ifdef OCTET_SANITIZE
#include <sanitizer/common_interface_defs.h>
#endif

// Saves the registers that a call must preserve, and returns into `to` with `to` as the first
// argument, which is how a new fibre's `begin` gets it.
extern "C" void emulator_swap_stacks(emulator::Fibre *to, emulator::Fibre *from);
static_assert(offsetof(emulator::Fibre, stack_pointer) == 0);
asm(R"(
    .pushsection .text
    .p2align 4
    .globl emulator_swap_stacks
emulator_swap_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rsi)
    mov (%rdi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = 256 << 10;
constexpr size_t GUARD_BYTES = 64 << 10;
constexpr int SAVED_REGISTERS = 6;

#ifdef OCTET_SANITIZE
Fibre *departed;

void depart(void **fake_stack, Fibre *from, const Fibre *to) {
    departed = from;
    __sanitizer_start_switch_fiber(fake_stack, to->stack, to->stack_bytes);
}

// This is also how the host thread's stack becomes known.
void arrive(void *fake_stack) {
    __sanitizer_finish_switch_fiber(fake_stack, &departed->stack, &departed->stack_bytes);
}
#else
void depart(void **, Fibre *, const Fibre *) {
}

void arrive(void *) {
}
#endif

void begin(const Fibre *fibre) {
    arrive(nullptr);
    fibre->entry();
}

} // namespace

void fibre_create(Fibre *fibre, void (*entry)()) {
    void *memory = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory, GUARD_BYTES, PROT_NONE) != 0) {
        fault("no memory for a thread's stack");
    }
    char *stack = static_cast<char *>(memory) + GUARD_BYTES;

    // Stacks that all began at one offset in a page would fight over a few sets of the cache.
    static size_t created;
    const size_t stagger = created++ % 64 * 17 * 64;
    void **top = reinterpret_cast<void **>(stack + STACK_BYTES - stagger);
    top[-2] = reinterpret_cast<void *>(begin); // below a null return address, as after a call
    *fibre = {top - 2 - SAVED_REGISTERS, stack, STACK_BYTES, entry};
}

void fibre_switch(Fibre *from, Fibre *to) {
    void *fake_stack = nullptr;
    depart(&fake_stack, from, to);
    emulator_swap_stacks(to, from);
    arrive(fake_stack);
}

} // namespace emulator
