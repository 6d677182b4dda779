#!/usr/bin/env python3
"""Times the tokenizer against Hugging Face's, and the readers and the loader on two sizes of data.

Takes about 3 minutes of CPU time and 1.5 GB of temporary files. Exits with 1 if a target is missed.
"""

import argparse
import csv
import json
import math
import os
import random
import resource
import shutil
import string
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import pyarrow.json
import pyarrow.parquet
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

TEXT_BYTES = 10_000_000
SMALL_TOKENS = 20_000_000  # enough to fill both of the loader's pools


@dataclass
class Bench:
    build: Path
    tokenizer: Path
    folder: Path
    missed: int = 0

    def report(self, name: str, figures: str, target: str, met: bool) -> None:
        print(f"{name:<24}{figures:<58}{target}: {'met' if met else 'MISSED'}", flush=True)
        self.missed += not met

    def tokenize(self, inputs: list[Path], *flags: str) -> tuple[Path, int, float]:
        """The new shards, their tokens, and the seconds that the whole process took."""
        out = Path(tempfile.mkdtemp(dir=self.folder))
        command = [self.build / "octet", "tokenize", *inputs, "--tokenizer", self.tokenizer]
        started = time.perf_counter()
        result = run_json(*command, "--out", out, "--json", *flags)
        return out, int(result["tokens"]), time.perf_counter() - started


def run_json(*command: object) -> dict[str, float]:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    result: dict[str, float] = json.loads(done.stdout)
    return result


def child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def best_of_three(measure: Callable[[], float]) -> float:
    return min(measure() for _ in range(3))


def read_documents(path: Path | None) -> list[str]:
    """Documents of 4,000 characters, from a file or else from Python's standard library."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = (
        [path] if path else sorted(set(library.rglob("*.py")) - set(library.glob("site-*/**/*")))
    )
    text = b"".join(file.read_bytes() for file in paths)[:TEXT_BYTES].decode(errors="ignore")
    return [text[start : start + 4000] for start in range(0, len(text), 4000)]


def time_reference(tokenizer: Path, documents: list[str], threads: int) -> tuple[int, float]:
    """Runs in a new process, since the thread count is read once. Times only the encoding."""
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    reference = Tokenizer.from_file(str(tokenizer))
    started = time.perf_counter()
    encodings = reference.encode_batch_fast(documents, add_special_tokens=False)
    return sum(map(len, encodings)), time.perf_counter() - started


def compare_tokenizers(bench: Bench, documents: list[str], jsonl: Path, threads: int) -> int:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        timing = pool.submit(time_reference, bench.tokenizer, documents, threads)
        their_tokens, theirs = timing.result()
    _, tokens, ours = bench.tokenize([jsonl], f"--threads={threads}")
    if tokens - their_tokens not in (0, len(documents)):  # without or with separators
        sys.exit(f"octet gave {tokens} tokens, and Hugging Face {their_tokens}")
    megabytes = sum(len(document.encode()) for document in documents) / 1e6
    rates = f"{megabytes / ours:.1f} MB/s, Hugging Face {megabytes / theirs:.1f} MB/s"
    ratio = theirs / ours
    bench.report(f"tokenize, {threads} thread(s)", f"{rates}: {ratio:.1f}x", "3x", ratio >= 3)
    return tokens


def time_long_lines(bench: Bench) -> None:
    """Ten times the size takes 12 times as long in n log n time, and 100 times in quadratic."""
    line = "".join(random.Random(1).choices(string.ascii_lowercase, k=10_000_000))
    path = bench.folder / "line.txt"

    def seconds(size: int) -> float:
        path.write_text(line[:size])
        before = child_cpu_seconds()
        bench.tokenize([path], "--threads=1")
        return child_cpu_seconds() - before

    start_up = best_of_three(lambda: seconds(1))
    short = best_of_three(lambda: seconds(len(line) // 10)) - start_up
    long = seconds(len(line)) - start_up
    power = math.log10(long / short)
    figures = f"1 MB in {short:.2f} s, 10 MB in {long:.2f} s of CPU: size^{power:.2f}"
    bench.report("line without a space", figures, "under size^1.3", power < 1.3)


def write_containers(folder: Path, documents: list[str]) -> list[Path]:
    folder.mkdir()
    rows = [{"id": number, "text": text} for number, text in enumerate(documents)]
    jsonl = folder / "a.jsonl"
    jsonl.write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "a.json").write_text(json.dumps(rows, indent=1))
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "text"], *enumerate(documents)])
    table = pyarrow.json.read_json(jsonl)
    pyarrow.parquet.write_table(
        table, folder / "a.parquet", row_group_size=1000, use_dictionary=False
    )
    for packer in ["gzip", "xz", "bzip2", "zstd"]:
        subprocess.run([packer, "-1", "-k", "-q", jsonl], check=True)
    return sorted(folder.iterdir())


def read_container(bench: Bench, path: Path) -> tuple[float, float]:
    """CPU seconds and peak megabytes. GNU time forks it, since a child inherits our own peak."""
    out, usage = bench.folder / "read", bench.folder / "usage"
    command = [bench.build / "octet", "tokenize", path, "--tokenizer=bytes", "--threads=1"]
    before = child_cpu_seconds()
    run_json("time", "--format=%M", "--output", usage, *command, "--out", out, "--json")
    shutil.rmtree(out)
    return child_cpu_seconds() - before, int(usage.read_text()) / 1e3


def time_readers(bench: Bench, documents: list[str]) -> None:
    small = write_containers(bench.folder / "small", documents)
    large = write_containers(bench.folder / "large", documents * 10)
    for paths in zip(small, large, strict=True):
        (short, low), (long, high) = (read_container(bench, path) for path in paths)
        figures = f"{short:.2f} s and {low:.0f} MB, then {long:.2f} s and {high:.0f} MB on 10x"
        met = long < 13 * short and high < 1.25 * low
        bench.report(f"read {paths[0].name}", figures, "under 13x and 1.25x", met)


def time_loader(bench: Bench, jsonl: Path, tokens: int) -> None:
    results = []
    for scale in [1, 10]:
        copies = scale * math.ceil(SMALL_TOKENS / tokens)
        repeated = bench.folder / "repeated.jsonl"
        repeated.write_bytes(jsonl.read_bytes() * copies)
        shards, total, _ = bench.tokenize([repeated], "--shard-tokens=5M")
        runs = [run_json(bench.build / "bench/bench_data_loader", shards) for _ in range(3)]
        results.append({key: sorted(run[key] for run in runs)[1] for key in runs[0]})
        rate = results[-1]["tokens_per_s"] / 1e6
        bench.report(
            f"loader, {total / 1e6:.0f}M tokens", f"{rate:.0f}M tokens/s", "20M", rate > 20
        )
    for name, key, unit, size in [
        ("time to first batch", "first_batch_s", "ms", 1e-3),
        ("resident memory", "resident_bytes", "MB", 1e6),
    ]:
        small, large = (result[key] / size for result in results)
        figures = (
            f"{small:.0f} {unit}, then {large:.0f} {unit} on 10x the data: {large / small:.2f}x"
        )
        bench.report(name, figures, "under 1.5x", large < 1.5 * small)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parent.parent / "build")
    parser.add_argument("--text", type=Path, help="default: Python's standard library")
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json; default: GPT-2's")
    options = parser.parse_args()
    build = ["cmake", "--build", options.build, "--target", "octet", "bench_data_loader"]
    subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
    tokenizer = options.tokenizer or hf_hub_download("openai-community/gpt2", "tokenizer.json")
    documents = read_documents(options.text)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options.build, Path(tokenizer), Path(folder))
        jsonl = bench.folder / "documents.jsonl"
        jsonl.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
        for threads in sorted({1, len(os.sched_getaffinity(0))}):
            tokens = compare_tokenizers(bench, documents, jsonl, threads)
        time_long_lines(bench)
        time_readers(bench, documents)
        time_loader(bench, jsonl, tokens)
    return int(bench.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
