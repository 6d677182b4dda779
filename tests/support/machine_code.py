"""What nvcc has made of a CUDA file."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest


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
