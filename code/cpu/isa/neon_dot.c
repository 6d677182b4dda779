// NEON with dot products of bytes: Neoverse N1, as in Graviton2, and Apple's M1.
#define HAS_BF16 0
#include "cpu/isa/neon.h"

#include "cpu/multipliers/vector.h"

#include "cpu/kernels/all.h"

const InstructionSet isa_neon_dot = {"neon_dot", &operations, FORMAT_FP32};
