// NEON with small matmuls in int8 and bf16: Neoverse V1 and N2, as in Graviton3, Apple's M2, and
// later.
#define HAS_BF16 1
#include "cpu/isa/neon.h"

#include "cpu/multipliers/mmla.h"

#include "cpu/kernels/all.h"

const InstructionSet isa_neon_i8mm = {"neon_i8mm", &operations, FORMAT_BF16};
