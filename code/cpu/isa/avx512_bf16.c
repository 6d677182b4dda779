// AVX-512 with VNNI and BF16: Zen 4 and later.
#define HAS_BF16 1
#define INT8_PACKING PACKING_INT8_OFFSET
enum { BLOCK_WORDS = 512 };
#include "cpu/isa/avx512.h"

#include "cpu/multipliers/vector.h"

#include "cpu/kernels/all.h"

const InstructionSet isa_avx512_bf16 = {"avx512_bf16", &operations, FORMAT_BF16};
