"""Hands a PyTorch model's weights and results to tests/gpt/test_golden.c."""

import os
import subprocess
from pathlib import Path

from safetensors.torch import save_file


def save(name, weights, loss, **values):
    """Writes the file into the working folder. `weights` have their gradients of `loss`."""
    values["loss"] = loss.reshape(1)
    for key, weight in weights.items():
        values[f"weight.{key}"] = 32 * weight
        values[f"grad.{key}"] = weight.grad
    tensors = {key: value.detach().float().contiguous() for key, value in values.items()}
    save_file(tensors, f"{name}.safetensors")


def check(octet, family, program="test_gpt_golden"):
    """Both the reference and the real model must match all the files of a family."""
    done = subprocess.run(
        [octet.program.parent / "tests" / program],
        env={**os.environ, "OCTET_TEST_DATA": str(Path.cwd()), "OCTET_TEST_FAMILY": family},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert "skipped:" not in done.stdout
