"""liboctet as it is built and installed. tests/library checks what its functions do."""

import re
import subprocess
from pathlib import Path


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_example_trains_and_generates(octet):
    Path("text.txt").write_text("one two three four five six. " * 200)
    lines = output(octet.program.with_name("octet_example"), "text.txt", "run", "one t").split("\n")
    losses = [float(line.split()[-1]) for line in lines[:3]]
    assert lines[2].startswith("step 60 of 60")
    assert losses[2] < losses[0]
    assert lines[3].startswith("one two three")


def test_it_exports_what_its_header_declares_and_no_more(octet, root):
    symbols = output("nm", "--dynamic", "--defined-only", octet.program.with_name("liboctet.so"))
    declared = re.findall(r"\b(octet_\w+)\(", (root / "code/octet.h").read_text())
    assert {line.split()[-1] for line in symbols.splitlines()} == set(declared)
