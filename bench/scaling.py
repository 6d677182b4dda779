#!/usr/bin/env python3
"""Calculates how the 1.5B model would scale. Nothing here is a measurement of a GPU or a network.

A cell is the part of its own speed that each GPU keeps: the time of a step's arithmetic, over that
and the time of the sending that the backward pass does not hide.
"""

import argparse
import math
from dataclasses import dataclass

PARAMETERS = 1.505e9  # of cfg/speed-1.5b.cfg
MOST_BUCKET_VALUES = 32 << 20
BACKWARD_PART = 2 / 3  # of a step that is one micro-batch
GPUS = (8, 64, 512)
GIGABITS = (1, 10, 400)


@dataclass(frozen=True)
class Mode:
    name: str
    block_bytes: int  # for 128 values; `bench/ranks.py traffic` bears these out
    sync_every: int = 1


MODES = (
    Mode("`none`", 512),
    Mode("`bf16`", 256),
    Mode("`int8`", 132),
    Mode("`sign`", 18),
    Mode("`sync_every = 8`", 512, 8),
    Mode("`sync_every = 64`, `int8`", 132, 64),
)


def efficiency(mode: Mode, gpus: int, gigabits: int, step: float, message: float) -> float:
    """`step` and `message` are in seconds."""
    buckets = math.ceil(PARAMETERS / MOST_BUCKET_VALUES)
    sent_bytes = 2 * (gpus - 1) / gpus * PARAMETERS / 128 * mode.block_bytes
    sending = sent_bytes * 8 / (gigabits * 1e9) + buckets * 2 * (gpus - 1) * message
    if mode.sync_every > 1:
        exposed = sending / mode.sync_every
    else:
        exposed = max(sending - BACKWARD_PART * step, sending / buckets)
    return step / (step + exposed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=float, default=1, help="seconds of arithmetic in a step")
    parser.add_argument("--message", type=float, default=5e-6, help="seconds to start a message")
    options = parser.parse_args()
    print("| Mode |", " | ".join(f"{gigabits} Gbit/s" for gigabits in GIGABITS), "|")
    print("|---|" + "--:|" * len(GIGABITS))
    for mode in MODES:
        cells = (
            " / ".join(
                f"{efficiency(mode, gpus, gigabits, options.step, options.message):.0%}"
                for gpus in GPUS
            )
            for gigabits in GIGABITS
        )
        print(f"| {mode.name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
