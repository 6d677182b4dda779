// Attention on random operands in host memory, for comparing one set of kernels with another.
#pragma once

#include "emulator/attention_backend.h"

typedef struct {
    AttentionShape shape; // a scale of 0 stands for 1 / sqrt(head_width)
    int64_t document;     // the length of each; 0 for none
    Format operands;      // of the tensors Q, K, V and dO; the results are fp32
} AttentionCase;

typedef struct {
    AttentionKernels kernels;
    AttentionBackward op;
    void *memory;
} AttentionRun;

// The operands depend only on the case, and their rows differ in size. The results start as NaN.
AttentionRun attention_run_new(const AttentionCase *given, AttentionKernels kernels);
void attention_run_free(AttentionRun *run);

void attention_run_forward(const AttentionRun *run);
void attention_run_backward(const AttentionRun *run);
