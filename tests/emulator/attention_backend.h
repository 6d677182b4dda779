// Back ends for testing the CUDA attention kernels apart from the rest of the CUDA back end.
#pragma once

#include "ops/backend.h"

typedef enum { KERNELS_CPU, KERNELS_PLAIN, KERNELS_TENSOR_CORES } AttentionKernels;

// The CPU back end with these attention kernels in place of its own. An emulated pass gets exactly
// the scratch memory that it asks for, full of NaN.
Backend *open_with_attention(AttentionKernels kernels);
