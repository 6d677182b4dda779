"""Decoding speed: octet in int8 against llama.cpp's q8_0, on the same model and threads.

python3 bench/decode.py MODEL [--threads N] [--llama-bench PATH] [section.key=value...]
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any


def run(*command: object) -> Any:
    """The JSON that a command prints."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def time_octet(options: argparse.Namespace) -> tuple[float, int]:
    """Tokens per second, and how many it wrote: the model may end its text early."""
    flags = ["--prompt=Once upon a time", "--temperature=0", f"--tokens={options.tokens}", "--json"]
    settings = ["precision.matmul=int8", "run.device=cpu", f"run.threads={options.threads}"]
    by_key = {setting.partition("=")[0]: setting for setting in settings + options.overrides}
    result = run(options.octet, "generate", options.model, *flags, *by_key.values())
    if result["tokens_per_s"] is None:
        raise SystemExit("the model ended its text at once, so there is nothing to time")
    return result["tokens_per_s"], len(result["ids"])


def time_llama_cpp(options: argparse.Namespace, gguf: Path, tokens: int) -> float:
    flags = ["-p", 0, "-n", tokens, "-t", options.threads, "-ngl", 0, "-r", 1, "-o", "json"]
    return float(run(options.llama_bench, "-m", gguf, *flags)[0]["avg_ts"])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a llama: a run folder or a Hugging Face folder")
    parser.add_argument("overrides", nargs="*", help="settings for octet, as section.key=value")
    parser.add_argument("--octet", default=Path(__file__).parent.parent / "build/octet")
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_intermixed_args()


def main() -> None:
    options = parse_options()
    speeds: dict[str, list[float]] = {"octet int8": [], "llama.cpp q8_0": []}
    ours, theirs = speeds.values()
    with tempfile.TemporaryDirectory() as folder:
        gguf = Path(folder, "model.gguf")
        run(options.octet, "export", options.model, gguf, "--dtype=q8_0", "--json")
        # They take turns, so that a drift in the machine's speed falls on both.
        for _ in range(options.rounds):
            speed, tokens = time_octet(options)
            ours.append(speed)
            theirs.append(time_llama_cpp(options, gguf, tokens))
    print(f"{tokens} tokens on {options.threads} threads; the median of {options.rounds} rounds")
    for name, rounds in speeds.items():
        spread = f"{min(rounds):.1f} to {max(rounds):.1f}"
        print(f"{name:15} {statistics.median(rounds):7.1f} tokens/s  ({spread})")
    print(f"{'ratio':15} {statistics.median(ours) / statistics.median(theirs):7.2f}")


if __name__ == "__main__":
    main()
