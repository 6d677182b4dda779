// AVX-512 with VNNI and BF16: Zen 4, Cooper Lake, Sapphire Rapids and later.
#define HAS_BF16 1
#include "cpu/avx512.h"

#include "cpu/kernels/all.h"

const InstructionSet isa_avx512_bf16 = {"avx512_bf16", &operations, FORMAT_BF16};
