"""The CUDA attention kernels in NVIDIA's disassembler, and the strength of their tests."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

KERNELS = {
    "attention_mma": 18,
    "attention_plain": 6,
    "attention_pack": 1,
    "attention_elementwise": 2,
}

# By the value of the kernel's Format. sm_90 has fp8 units only for wgmma, and goes through fp16.
BF16, FP16, E4M3 = "1", "2", "3"
MULTIPLIERS = {
    "sm_89": {
        BF16: "HMMA.16816.F32.BF16",
        FP16: "HMMA.16816.F32",
        E4M3: "QMMA.16832.F32.E4M3.E4M3",
    },
    "sm_90": {BF16: "HMMA.16816.F32.BF16", FP16: "HMMA.16816.F32", E4M3: "HMMA.16816.F32"},
}

# A file, some text that it holds once, and what to put there.
MUTATIONS = {
    "no barrier between tiles": ("sweep.cuh", "__syncthreads(); // this stage", "//"),
    "no barrier before the results": ("sweep.cuh", "__syncthreads(); // no warp", "//"),
    "no barrier after the results": ("sweep.cuh", "__syncthreads(); // the results", "//"),
    "no wait for the copies": ("sweep.cuh", "Engine::await();\n", "\n"),
    "a window one too short": ("sweep.cuh", "(int)shape.window + 1", "(int)shape.window"),
    "a wrong fragment of B": ("mma.cu", "[n][1], a, b[2], b[3]", "[n][1], a, b[3], b[2]"),
    "a wrong fragment of A": ("mma.cu", "left.at[r % 2]", "left.at[r / 2]"),
    "fp8 keys in the wrong order": ("mma.cu", "EVEN_BYTES = 0x6420", "EVEN_BYTES = 0x6240"),
    "no swizzle": ("tile.cuh", "return (row & 7) / (8 / SPREAD);", "return 0;"),
    "fp8 sums left on the tensor cores": ("mma.cu", "PROMOTES = IS_FP8", "PROMOTES = false"),
    "sums not carried to a new peak": ("passes.cuh", "peaks_[i] == earlier[i] ?", "true ?"),
}


@pytest.fixture
def build(octet):
    return octet.program.parent


def instructions_by_kernel(build, stem, architecture):
    """Of what was built, with NVIDIA's tools from the PATH or from their Python packages."""
    packaged = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin")
    path = os.pathsep.join([os.environ["PATH"], *map(str, packaged)])
    objects = list(build.glob(f"code/cuda/**/{stem}.cu.o"))
    if not objects or not shutil.which("cuobjdump", path=path):
        pytest.skip("this needs a build with CUDA, and cuobjdump")
    listing = subprocess.run(
        ["cuobjdump", "--dump-sass", "--gpu-architecture", architecture, objects[0]],
        env={"PATH": path},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    kernels = listing.split("Function : ")[1:]
    if not kernels:
        pytest.skip(f"the build has no {architecture}")
    opcode = r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)"
    return {kernel.split()[0]: set(re.findall(opcode, kernel)) for kernel in kernels}


@pytest.mark.parametrize("architecture", MULTIPLIERS)
@pytest.mark.parametrize("stem", KERNELS)
def test_kernels_spill_nothing_and_use_the_intended_instructions(build, stem, architecture):
    kernels = instructions_by_kernel(build, stem, architecture)
    assert len(kernels) == KERNELS[stem]
    for name, opcodes in kernels.items():
        families = {opcode.split(".")[0] for opcode in opcodes}
        multipliers = {opcode for opcode in opcodes if re.match("[A-Z]MMA", opcode)}
        assert not families & {"STL", "LDL"}, name
        if stem == "attention_mma":
            number = re.search(r"Format(\d)E", name)[1]
            assert multipliers == {MULTIPLIERS[architecture][number]}, name
            assert {"LDSM.16.M88.4", "LDSM.16.MT88.4", "LDGSTS.E.BYPASS.128"} <= opcodes, name
        else:
            assert not multipliers, name
            assert not families & {"LDSM", "LDGSTS"}, name


def mutant_passes(root, build, mutation):
    """Builds and runs the emulated tests on a changed copy of the tensor-core kernels."""
    folder = build / "mutant" / "cuda"
    folder.mkdir(parents=True, exist_ok=True)
    for source in (root / "code" / "cuda").glob("attention_*"):
        shutil.copyfile(source, folder / source.name)
    if mutation:
        name, old, new = mutation
        file = folder / f"attention_{name}"
        assert file.read_text().count(old) == 1, old
        file.write_text(file.read_text().replace(old, new))
    subprocess.run(["cmake", "--build", build, "--target", "test_mutant"], check=True)
    quick = {key: value for key, value in os.environ.items() if key != "OCTET_TEST_FULL"}
    return subprocess.run(build / "mutant" / "test_mutant", env=quick).returncode == 0


# One test, since the mutants share a folder.
def test_every_mutant_fails_the_emulated_tests(root, build):
    if not (build / "tests" / "emulator" / "test_emulator_attention").exists():
        pytest.skip("the build has no emulator")
    assert mutant_passes(root, build, None)
    assert [name for name, change in MUTATIONS.items() if mutant_passes(root, build, change)] == []


def test_the_benchmark_times_both_sides(root, build):
    subprocess.run(["cmake", "--build", build, "--target", "bench_attention"], check=True)
    script = [sys.executable, root / "bench" / "attention.py", build / "bench" / "bench_attention"]
    small = ["--device=cpu", "--sequences=1", "--length=96", "--heads=1"]
    table = subprocess.run(script + small, capture_output=True, text=True, check=True).stdout
    for name, window in [("fp8 two-pass", 64), ("element-wise", 1), ("PyTorch bf16", 96)]:
        assert re.search(rf"^{name} +{window}( +\d\S*){{4}}$", table, re.MULTILINE), table
