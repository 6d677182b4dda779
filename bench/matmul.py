#!/usr/bin/env python3
"""Times octet's matmuls beside oneDNN's, as PyTorch carries it, on a model's shapes.

Both sides have their weights packed beforehand, and in int8 both apply scales to the sums. The two
take turns, and each is judged by its best round.
"""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch

LEAST_SECONDS = 0.1  # of one measurement, as in code/measure/kernel_timing.c

# Tokens, in and out. The products of e512h4d8w256 on 2,048 tokens have these shapes, the last of
# them in a weight's gradient.
SHAPES = ["2048x512x2048", "2048x2048x512", "2048x512x512", "512x2048x2048"]


def onednn(matmul: str, tokens: int, inputs: int, outputs: int) -> Callable[[], object]:
    if matmul == "int8":
        codes = torch.randint(0, 256, (tokens, inputs), dtype=torch.uint8)
        weight = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8)
        packed = torch.ops.onednn.qlinear_prepack(weight, [tokens, inputs])
        scales, zeros = torch.rand(outputs), torch.zeros(outputs, dtype=torch.int64)
        return lambda: torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
    dtype = torch.bfloat16 if matmul == "bf16" else torch.float32
    values = torch.randn(tokens, inputs, dtype=dtype)
    matrix = torch.randn(outputs, inputs, dtype=dtype)
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix, tokens)
    return lambda: torch.ops.mkldnn._linear_pointwise(values, packed, None, "none", [], "")


def their_seconds(multiply: Callable[[], object]) -> float:
    multiply()
    calls, start = 0, time.perf_counter()
    while calls < 2 or time.perf_counter() - start < LEAST_SECONDS:
        multiply()
        calls += 1
    return (time.perf_counter() - start) / calls


def our_seconds(matmul: str, shape: str, options: argparse.Namespace) -> float:
    settings = ["run.device=cpu", f"run.threads={options.threads}", f"precision.matmul={matmul}"]
    command = [options.octet, "bench", "--json", "--matmul", shape, *settings]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(json.loads(done.stdout)["kernels"][0]["seconds"])


def compare(matmul: str, shape: str, options: argparse.Namespace) -> None:
    tokens, inputs, outputs = (int(size) for size in shape.split("x"))
    multiply = onednn(matmul, tokens, inputs, outputs)
    rounds = [
        (our_seconds(matmul, shape, options), their_seconds(multiply))
        for _ in range(options.rounds)
    ]
    ours, theirs = (
        2e-9 * tokens * inputs * outputs / min(side) for side in zip(*rounds, strict=True)
    )
    print(f"{matmul:<6}{shape:<16}{ours:8.0f}{theirs:8.0f}{ours / theirs:7.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--octet", default=str(Path(__file__).parent.parent / "build" / "octet"))
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="TOKENSxINxOUT")
    parser.add_argument(
        "--matmuls", nargs="+", choices=["int8", "bf16", "fp32"], default=["int8", "bf16", "fp32"]
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"{'Gop/s':<22}{'octet':>8}{'oneDNN':>8}")
    for matmul in options.matmuls:
        if matmul == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            print("bf16  oneDNN has none on this processor")
            continue
        for shape in options.shapes:
            compare(matmul, shape, options)


if __name__ == "__main__":
    main()
