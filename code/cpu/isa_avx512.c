// AVX-512 with VNNI: Cascade Lake and Ice Lake.
#define HAS_BF16 0
#include "cpu/avx512.h"

#include "cpu/kernels/all.h"

const InstructionSet isa_avx512 = {"avx512", &operations, FORMAT_FP32};
