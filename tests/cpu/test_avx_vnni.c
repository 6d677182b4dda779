#include "in_software.h"

#define isa_avx_vnni isa_in_software
#include "cpu/isa/avx_vnni.c" // NOLINT(bugprone-suspicious-include)
