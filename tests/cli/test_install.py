"""What `cmake --install` needs. outside/test_package.py installs a clone."""

import re
import subprocess

import pytest


def test_building_the_program_builds_all_that_is_installed(octet):
    """The quick start builds only that target."""
    build = octet.program.parent
    if not (build / "build.ninja").exists():
        pytest.skip("the build is not Ninja's")
    script = (build / "cmake_install.cmake").read_text()
    installed = set(re.findall(f'"{re.escape(str(build))}/([^"$]+)"', script))
    outputs = subprocess.check_output(["ninja", "-t", "targets", "all"], cwd=build, text=True)
    built = installed & {line.partition(": ")[0] for line in outputs.splitlines()}
    assert {"octet", "liboctet.so", "octet.1"} <= built
    graph = subprocess.check_output(["ninja", "-t", "graph", "octet"], cwd=build, text=True)
    assert {(build / name).resolve().name for name in built} <= set(
        re.findall(r'\[label="([^"]+)"', graph)
    )
