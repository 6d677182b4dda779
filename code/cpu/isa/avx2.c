// AVX2 with FMA: Haswell, Zen and later.
#define HAS_VNNI 0
#include "cpu/isa/avx2.h"

#include "cpu/multipliers/vector.h"

#include "cpu/kernels/all.h"

const InstructionSet isa_avx2 = {"avx2", &operations, FORMAT_FP32};
