// Moves tensors between a back end's memory and safetensors files, through one small buffer.
// With no back end, the tensors are in host memory.
#pragma once

#include "base/file.h"
#include "ops/backend.h"

typedef struct {
    char name[80];
    Tensor tensor;  // fp32 or bf16, unpadded
    bool is_vector; // stored as [cols]
} NamedTensor;

typedef struct {
    NamedTensor *items;
    int64_t count;
} NamedTensors;

// Fails, and leaves no file, if a value is not finite.
Status tensors_save(Backend *backend, NamedTensors tensors, const char *path);

// The file may hold them in another format, and may hold more. Refuses values that are not finite.
Status tensors_load(Backend *backend, NamedTensors tensors, const HeldFile *held);

// Fails, naming the tensor, if a value is not finite.
Status tensors_check_finite(Backend *backend, NamedTensors tensors);
