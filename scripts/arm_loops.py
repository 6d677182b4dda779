#!/usr/bin/env python3
"""Simulates the inner loops of the Arm micro-kernels on Neoverse cores, with llvm-mca.

    scripts/arm_loops.py build-aarch64

It prints each loop's multiplications a cycle, and their share of the multiplying pipes' peak.
It fails if a loop spills to the stack, or if anything else than those pipes limits it.
"""

import re
import subprocess
import sys
from pathlib import Path

TILE_REGISTERS = 24

# The instruction set, the instruction, the cores, and how many other instructions of a step need
# the same pipes: the matmul instructions take their rows in pairs.
DOT_CORES = ("neoverse-n1", "neoverse-v1")
MATMUL_CORES = ("neoverse-v1", "neoverse-n2", "neoverse-v2")
KERNELS = [
    ("neon_dot", "sdot", DOT_CORES, 0),
    ("neon_dot", "fmla", DOT_CORES, 0),
    ("neon_i8mm", "smmla", MATMUL_CORES, 3),
    ("neon_i8mm", "bfmmla", MATMUL_CORES, 3),
]


def output(*command: str, given: str = "") -> str:
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


def inner_loops(program: Path) -> list[list[str]]:
    """The runs of multiply_panel that branch back to their start, and nowhere else."""
    listing = output("aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", str(program))
    body = re.findall(r"<multiply_panel[^>+]*>:\n(.*?)\n\n", listing, re.DOTALL)[0]
    code = {int(at, 16): text for at, text in re.findall(r"(\w+):\t(.*)", body)}
    branches = {at: re.search(r"(\w+) <", text) for at, text in code.items()}
    loops = []
    for end, branch in branches.items():
        start = int(branch[1], 16) if branch else end
        if start in code and start < end and not any(branches[at] for at in range(start, end, 4)):
            loops.append([*(code[at] for at in range(start, end, 4)), "b.ne ."])
    return loops


def cycles(loop: list[str], core: str) -> tuple[float, float]:
    """Of one pass: as simulated, and as its busiest unit allows, to a tenth."""
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={core}", "-iterations=1000"]
    report = output(*command, given="\n".join(loop))
    simulated = int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / 1000
    return simulated, float(re.findall(r"Block RThroughput: +([\d.]+)", report)[0])


def only(name: str, loop: list[str]) -> list[str]:
    return [line for line in loop if line.split()[0] == name]


def main() -> None:
    objects = Path(sys.argv[1], "code/CMakeFiles/octet_core.dir/cpu/isa")
    failed = False
    for isa, name, cores, others in KERNELS:
        loops = [loop for loop in inner_loops(objects / f"{isa}.c.o") if not only("shll", loop)]
        loop = max(loops, key=lambda loop: len(only(name, loop)))
        count = len(only(name, loop))
        failed |= count < TILE_REGISTERS or any("[sp" in line for line in loop)
        for core in cores:
            taken, bound = cycles(loop, core)
            _, peak = cycles(only(name, loop), core)
            rate = f"{count / taken:.2f} a cycle, {peak / taken:.0%} of the peak"
            print(f"{isa:<10} {name:<7}{core:<12} {rate}")
            failed |= bound > peak * (1 + others / TILE_REGISTERS) + 0.1
    sys.exit("a loop is too slow" if failed else 0)


if __name__ == "__main__":
    main()
