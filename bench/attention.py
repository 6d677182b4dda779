#!/usr/bin/env python3
"""Times octet's attention kernels beside PyTorch's scaled_dot_product_attention.

The default shape is one layer of the 1.5B speed test. Each time includes rounding the operands.
FLOPs count only the pairs that the mask allows, and the backward pass as 2.5 forward ones.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

LEAST_SECONDS = 0.1  # of one measurement, as in code/measure/kernel_timing.c


@dataclass
class Timing:
    name: str
    window: int
    forward: float  # seconds
    backward: float


def time_octet(options: argparse.Namespace) -> tuple[str, list[Timing]]:
    """The device's description, and the timings."""
    sizes = (options.sequences, options.length, options.heads, options.head_width)
    command = [options.program, options.device, *map(str, sizes)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.returncode)
    device, *lines = done.stdout.splitlines()
    rows = [line.split("\t") for line in lines]
    return device, [Timing(name, int(w), float(f), float(b)) for name, w, f, b in rows]


def seconds_each(work: Callable[[], object], wait: Callable[[], None]) -> float:
    repeats = 1
    while True:
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        seconds = time.perf_counter() - start
        if repeats > 1 and seconds >= LEAST_SECONDS:
            return seconds / repeats
        repeats *= 2


def time_pytorch(options: argparse.Namespace, name: str) -> Timing:
    """Plain causal attention: PyTorch's fused kernels have no windows and no fp8."""
    import torch

    shape = (options.sequences, options.length, options.heads, options.head_width)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[name]
    *operands, d_out = (
        torch.randn(shape, device=options.device, dtype=dtype).transpose(1, 2).requires_grad_()
        for _ in range(4)
    )
    q, k, v = operands

    def forward() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def wait() -> None:
        if q.is_cuda:
            torch.cuda.synchronize(q.device)

    out = forward()
    return Timing(
        f"PyTorch {name}",
        options.length,
        seconds_each(forward, wait),
        seconds_each(lambda: torch.autograd.grad(out, operands, d_out, retain_graph=True), wait),
    )


def print_table(options: argparse.Namespace, timings: list[Timing]) -> None:
    print(f"{'':<14}{'window':>7}{'forward ms':>12}{'TFLOPS':>9}{'backward ms':>13}{'TFLOPS':>9}")
    for timing in timings:
        pairs = sum(min(position, timing.window) for position in range(options.length))
        teraflops = 4e-12 * pairs * options.sequences * options.heads * options.head_width
        print(
            f"{timing.name:<14}{timing.window:>7}"
            f"{1e3 * timing.forward:>12.3f}{teraflops / timing.forward:>9.3g}"
            f"{1e3 * timing.backward:>13.3f}{2.5 * teraflops / timing.backward:>9.3g}"
        )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of bench_attention")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--sequences", type=int, default=24)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--heads", type=int, default=20)
    parser.add_argument("--head-width", type=int, default=128, choices=(64, 128))
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    device, timings = time_octet(options)
    try:
        timings += [time_pytorch(options, name) for name in ("bf16", "fp16")]
    except (ImportError, AssertionError, RuntimeError) as error:  # absent, or built for the CPU
        print(f"PyTorch was not timed: {error}")
    print(device)
    print_table(options, timings)
    totals = {t.name: t.forward + t.backward for t in timings if t.window == options.length}
    names = ("fp8", "bf16", "library bf16", "PyTorch bf16")
    shown = [name for name in names if name in totals]
    print("both passes:", ", ".join(f"{name} {1e3 * totals[name]:.3g} ms" for name in shown))


if __name__ == "__main__":
    main()
