#!/usr/bin/env python3
"""Times octet's step on one thread and on every core, alone and beside a program that keeps one
core busy.

The cases take turns. Each is judged by the median of its rounds' mean speeds: the fastest step
would hide the very stalls that are looked for.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

MODELS = {
    "small": ["model.dims=e128h1d4w128", "train.batch=8", "train.length=128"],
    "bytes": ["model.dims=e512h4d8w256", "train.batch=8", "train.length=256"],
}


def speed(model: str, threads: int, busy: bool, options: argparse.Namespace) -> float:
    command = [options.octet, "bench", "--json", f"--seconds={options.seconds}", *MODELS[model]]
    command += ["run.device=cpu", f"run.threads={threads}"]
    with subprocess.Popen([sys.executable, "-c", f"while {busy}: pass"]) as neighbour:
        try:
            done = subprocess.run(command, capture_output=True, text=True, check=True)
        finally:
            neighbour.kill()
    return float(json.loads(done.stdout)["tokens_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--octet", default=str(Path(__file__).parent.parent / "build" / "octet"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="timed in each round")
    options = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    print(f"{'tokens/s':<14}{'1 thread':>10}{f'{cores} threads':>12}")
    for model in options.models:
        for busy in (False, True):
            rounds = [
                [speed(model, threads, busy, options) for threads in (1, cores)]
                for _ in range(options.rounds)
            ]
            one, many = (statistics.median(side) for side in zip(*rounds, strict=True))
            name = f"{model}, {'busy' if busy else 'alone'}"
            print(f"{name:<14}{one:10.0f}{many:12.0f}{many / one:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
