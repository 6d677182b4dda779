#!/usr/bin/env python3
"""Times each kind of tokenizer against Hugging Face's, by CPU time on one thread.

The tokenizers are learnt from the text, in each family's configuration. Takes about 2 minutes.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
os.environ["RAYON_NUM_THREADS"] = "1"

from data import Bench, child_cpu_seconds, read_documents  # noqa: E402
from huggingface_hub import hf_hub_download  # noqa: E402
from support import tokenizer_kinds as kinds  # noqa: E402
from tokenizers import Tokenizer  # noqa: E402


def tokenizers(documents: list[str]) -> Iterator[tuple[str, Tokenizer]]:
    yield "gpt2", Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    yield "qwen", kinds.qwen(documents, 32_000)
    learnt = kinds.learn_characters(documents, 32_000, 1000, True)
    for kind in kinds.CHARACTER_KINDS:
        yield kind, kinds.over_characters(kind, learnt)


def time_ours(bench: Bench, documents: list[str]) -> float:
    jsonl = bench.folder / "documents.jsonl"
    jsonl.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    before = child_cpu_seconds()
    bench.tokenize([jsonl], "--threads=1")
    return child_cpu_seconds() - before


def time_theirs(bench: Bench, documents: list[str]) -> float:
    reference = Tokenizer.from_file(str(bench.tokenizer))
    started = time.process_time()
    reference.encode_batch_fast(documents, add_special_tokens=False)
    return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--text", type=Path, help="default: Python's standard library")
    options = parser.parse_args()
    documents = read_documents(options.text)
    megabytes = sum(len(document.encode()) for document in documents) / 1e6
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options.build, Path(folder, "tokenizer.json"), Path(folder))
        for kind, tokenizer in tokenizers(documents):
            tokenizer.save(str(bench.tokenizer))
            rounds = [
                (
                    time_theirs(bench, documents),
                    time_ours(bench, documents),
                    time_ours(bench, ["a"]),
                )
                for _ in range(3)
            ]
            theirs, ours, start_up = map(min, zip(*rounds, strict=True))
            rates = f"{megabytes / ours:.1f} MB/s, Hugging Face {megabytes / theirs:.1f} MB/s"
            times = f"of our {ours:.2f} s, starting takes {start_up:.2f} s"
            print(f"{kind:<10}{rates}: {theirs / ours:.1f}x; {times}", flush=True)


if __name__ == "__main__":
    main()
