"""Two values for one setting on a command line."""

import subprocess
from pathlib import Path

import pytest


def run_as_typed(octet, words):
    return subprocess.run(
        [octet.program, *words.split()], capture_output=True, text=True, timeout=900
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train tiny.cfg data.train=text.txt data.train=other.txt", "with commas between"),
        ("train data.train=text.txt run.threads=1 data.train=other.txt", "with commas between"),
        ("train tiny.cfg optimizer.lr=1 Optimizer.LR=2", "by optimizer.lr=1 and by Optimizer.LR=2"),
        ("train tiny.cfg run.dir=a run.dir=b --resume", "run.dir is set twice"),
        ("bench tiny.cfg train.batch=1 train.batch=2", "train.batch is set twice"),
        ("selftest run.device=cuda run.device=cpu", "run.device is set twice"),
        ("compare tiny.cfg --seconds 1 --vary train.batch=1,2 train.batch=3", "is set twice"),
    ],
)
def test_neither_is_dropped_in_silence(octet, tiny, words, message):
    done = run_as_typed(octet, words)
    assert done.returncode == 2
    assert message in done.stderr
    assert {path.name for path in Path().iterdir()} == {tiny, "text.txt"}


def test_one_value_may_be_repeated_and_overrules_the_config(octet, tiny):
    assert run_as_typed(octet, f"train {tiny} train.steps=2 train.steps=2").returncode == 0
    assert octet.json("info", "run")["step"] == 2
    assert "set twice" in run_as_typed(octet, "generate run run.threads=1 run.threads=2").stderr
