// Which instruction sets this processor, and its operating system, can run.
#include "cpu/cpu.h"

#include <stdio.h>
#include <strings.h>

extern const InstructionSet isa_avx512_bf16, isa_avx512, isa_avx_vnni, isa_avx2, isa_portable;

#ifdef __x86_64__
#include <cpuid.h>

// Not every compiler's __builtin_cpu_supports knows this one.
static bool has_avx_vnni(void) {
    unsigned registers[4];
    return __get_cpuid_count(7, 1, &registers[0], &registers[1], &registers[2], &registers[3]) &&
           (registers[0] & bit_AVXVNNI) != 0;
}
#endif

const InstructionSet *cpu_instruction_set(int index) {
    const InstructionSet *sets[5];
    int count = 0;
#ifdef __x86_64__
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    if (avx512 && __builtin_cpu_supports("avx512bf16")) {
        sets[count++] = &isa_avx512_bf16;
    }
    if (avx512) {
        sets[count++] = &isa_avx512;
    }
    if (avx2 && has_avx_vnni()) {
        sets[count++] = &isa_avx_vnni;
    }
    if (avx2) {
        sets[count++] = &isa_avx2;
    }
#endif
    sets[count++] = &isa_portable;
    return index < count ? sets[index] : NULL;
}

Status cpu_find_instruction_set(const char *name, const InstructionSet **set) {
    char names[96] = "auto";
    for (int index = 0; (*set = cpu_instruction_set(index)) != NULL; index++) {
        if (name == NULL || strcasecmp(name, "auto") == 0 || strcasecmp(name, (*set)->name) == 0) {
            return STATUS_OK;
        }
        snprintf(names + strlen(names), sizeof names - strlen(names), ", %s", (*set)->name);
    }
    return BAD_INPUT("run.isa = %s: this processor has no such instruction set; use one of %s",
                     name, names);
}
