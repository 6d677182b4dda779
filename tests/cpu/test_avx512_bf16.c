#include "in_software.h"

#define isa_avx512_bf16 isa_in_software
#include "cpu/isa/avx512_bf16.c" // NOLINT(bugprone-suspicious-include)
