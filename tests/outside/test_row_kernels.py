"""The CUDA row kernels in NVIDIA's disassembler."""

import pytest
from support.machine_code import instructions_by_kernel

# How many kernels of each file have their formats fixed at compile time.
HOT_KERNELS = {
    "kernels/norm": 7,
    "kernels/heads": 8,
    "kernels/bias": 4,
    "kernels/gates": 22,
    "kernels/loss": 3,
    "kernels/tokens": 10,
    "kernels/operands": 6,
    "kernels/columns": 13,
    "attention/pack": 1,
    "attention/elementwise": 2,
}


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90"])
@pytest.mark.parametrize("stem", HOT_KERNELS)
def test_nothing_spills_and_hot_kernels_have_no_jump_table(octet, stem, architecture):
    kernels = instructions_by_kernel(octet.program.parent, stem, architecture)
    hot = [name for name in kernels if "FixedRow" in name]
    assert len(hot) == HOT_KERNELS[stem]
    for name, opcodes in kernels.items():
        families = {opcode.split(".")[0] for opcode in opcodes}
        assert not families & {"STL", "LDL"}, name
        assert name not in hot or not families & {"BRX", "BRXU"}, name
