// AVX-512 with VNNI: Intel's from Cascade Lake on.
#define HAS_BF16 0
#define INT8_PACKING PACKING_INT8_OFFSET
enum { BLOCK_WORDS = 512 };
#include "cpu/isa/avx512.h"

#include "cpu/multipliers/vector.h"

#include "cpu/kernels/all.h"

const InstructionSet isa_avx512 = {"avx512", &operations, FORMAT_FP32};
