#include "device/device.h"

#include "cpu/cpu.h"

#include <strings.h>

Status device_open(const DeviceChoice *choice, Backend **backend) {
    const char *device = choice->device != NULL ? choice->device : "auto";
    if (strcasecmp(device, "auto") != 0 && strcasecmp(device, "cpu") != 0) {
        return BAD_INPUT("run.device = %s: this build has only the cpu", device);
    }
    const InstructionSet *set;
    TRY(cpu_find_instruction_set(choice->isa, &set));
    return cpu_open(set, choice->threads, backend);
}

const char *device_isa_name(int index) {
    const InstructionSet *set = cpu_instruction_set(index);
    return set != NULL ? set->name : NULL;
}
