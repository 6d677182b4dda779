// AMX with AVX-512: Sapphire Rapids and later.
#define HAS_BF16 1
#define INT8_PACKING PACKING_INT8
enum { BLOCK_WORDS = 256 }; // so that a tile's left rows fit in the L1 cache
#include "cpu/isa/avx512.h"

#include "cpu/multipliers/amx.h"

#include "cpu/kernels/all.h"

const InstructionSet isa_amx = {"amx", &operations, FORMAT_BF16};
