// AVX2 with VNNI: Alder Lake and later.
#define HAS_VNNI 1
#include "cpu/isa/avx2.h"

#include "cpu/multipliers/vector.h"

#include "cpu/kernels/all.h"

const InstructionSet isa_avx_vnni = {"avx_vnni", &operations, FORMAT_FP32};
