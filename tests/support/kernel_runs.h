// Both passes of one CPU operation on fixed random inputs, for comparing results bit by bit.
#pragma once

#include "cpu/cpu.h"

typedef struct {
    uint64_t hash;                          // of every result
    bool forward_is_fine, backward_is_fine; // some of the work was in loops of FINE_TASKS tasks
} KernelRun;

KernelRun run_linear(const InstructionSet *set, int threads, Recipe recipe, int64_t tokens,
                     int64_t in, int64_t out);

// Documents are 150 tokens long.
KernelRun run_attention(const InstructionSet *set, int threads, AttentionShape shape);

// Checks that attention gives the same bits on any number of threads, in all its formats.
void assert_attention_repeats(const InstructionSet *set);
