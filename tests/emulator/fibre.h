// Cooperative threads. A warp instruction takes 32 switches, so a switch makes no system call.
#pragma once

#include <cstddef>

namespace emulator {

// A zeroed fibre stands for the host thread itself.
struct Fibre {
    void *stack_pointer; // while it is suspended
    const void *stack;
    size_t stack_bytes;
    void (*entry)();
};

// Gives a fibre a stack, on which the first switch to it calls `entry`. That must never return.
void fibre_create(Fibre *fibre, void (*entry)());

// Suspends `from`, which is running, and resumes another.
void fibre_switch(Fibre *from, Fibre *to);

} // namespace emulator
