"""Inputs beyond the limits of doc/reliability.md, and memory over a long run."""

import json
import os
import re
import resource
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from support import model_files, runs
from support.runs import FULL, SMALLEST

HUGE = 4 << 30
LARGEST = ["model.width=65536", "model.heads=512", "model.layers=4096", "model.ffn=1M"]
TENSOR = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}


@pytest.fixture(scope="module")
def sanitized(octet):
    return b"__asan_init" in octet.program.read_bytes()


def confine():
    """One gigabyte, and one second of the processor, which other work cannot use up.

    Page faults count too, and a busy host slows them, so only --full holds to the second.
    """
    seconds = 1 if FULL else 20
    resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))


@pytest.fixture
def refusal(octet, sanitized):
    """AddressSanitizer itself needs more than those limits."""
    return lambda *arguments: octet.refuses(*arguments, preexec_fn=None if sanitized else confine)


def sparse(size, start=b""):
    def write(path):
        path.write_bytes(start)
        os.truncate(path, size)

    return write


def endless_line(path):
    """Read once, since filling the cache with a hole's zeros is no work of the program's."""
    sparse(HUGE, b'{"text": "')(path)
    with path.open("rb") as file:
        for _ in range(270):
            file.read(1 << 20)


def text(make):
    return lambda path: path.write_bytes(make())


def values(count):
    return b'{"a":[' + b"{}," * (count // 2) + b"0]}"


def nested():
    return b'{"a":' + b"[" * 100_000


def header(make):
    def write(path):
        content = make()
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        path.write_bytes(struct.pack("<Q", len(content)) + content)

    return write


def changed(**changes):
    return lambda path: model_files.write_json(path, model_files.read_json(path) | changes)


def tokenizer_with_id(number):
    model = {"vocab": {"a": number}, "merges": []}
    return json.dumps({"model": model, "pre_tokenizer": {"type": "ByteLevel"}}).encode()


MODEL_FILES = [
    ("state.json", sparse(HUGE), "limit of 4 MiB"),
    ("state.json", text(nested), "limit of 2048 levels"),
    ("state.json", text(lambda: values(2_000_000)), "limit of 1000000 JSON values"),
    ("config.json", sparse(HUGE), "limit of 16 MiB"),
    ("config.json", changed(num_hidden_layers=10**9), "layers"),
    ("config.json", changed(hidden_size=2**62), "hidden_size"),
    ("config.json", changed(vocab_size=2**32), "vocab_size"),
    ("config.json", changed(num_hidden_layers=4096, hidden_size=65536), "have the shape"),
    ("model.safetensors", sparse(1000, struct.pack("<Q", 2**64 - 1)), "cut short"),
    ("model.safetensors", sparse(500 << 20, struct.pack("<Q", 400 << 20)), "limit of 16 MiB"),
    ("model.safetensors", header(nested), "limit of 2048 levels"),
    ("model.safetensors", header(lambda: values(10_000_000)), "limit of 1000000 JSON values"),
    ("model.safetensors", header(lambda: dict.fromkeys(range(100_001), TENSOR)), "100000 tensors"),
    ("model.safetensors", header(lambda: {"t": TENSOR | {"shape": [1] * 9}}), "at most 8"),
    ("model.safetensors", header(lambda: {"t": TENSOR | {"shape": [2**32] * 2}}), "impossible"),
    ("model.safetensors", header(lambda: {"t": TENSOR | {"shape": [2**62]}}), "do not match"),
    ("tokenizer.json", sparse(HUGE), "limit of 128 MiB"),
    ("tokenizer.json", text(nested), "limit of 2048 levels"),
    ("tokenizer.json", text(lambda: values(9_000_000)), "limit of 8000000 JSON values"),
    ("tokenizer.json", text(lambda: tokenizer_with_id(2**24)), "from 0 to 16777215"),
    ("tokenizer_config.json", sparse(HUGE), "limit of 16 MiB"),
]


@pytest.mark.parametrize(("name", "write", "complaint"), MODEL_FILES)
def test_an_oversized_model_file_is_refused_at_once(refusal, name, write, complaint):
    model_files.write_random_llama("model", num_hidden_layers=1)
    Path("model/tokenizer.json").write_bytes(tokenizer_with_id(0))
    write(Path("model") / name)
    assert complaint in refusal("generate", "model", "run.device=cpu", "run.threads=1")


@pytest.mark.parametrize(
    ("name", "write", "complaint"),
    [
        ("tiny.cfg", sparse(HUGE), "limit of 1 MiB"),
        ("data.jsonl", endless_line, "data.jsonl:1: the line is over the limit"),
        ("data.jsonl", text(nested), "limit of 2048 levels"),
        ("data.jsonl", text(lambda: values(9_000_000)), "limit of 8000000 JSON values"),
        ("data.bin", sparse(2048, struct.pack("<3i", 20240520, 1, 2**31 - 1)), "data.bin"),
    ],
)
def test_an_oversized_config_or_data_file_is_refused_at_once(refusal, tiny, name, write, complaint):
    write(Path(name))
    assert complaint in refusal("train", tiny, f"data.train={name}")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (["model.dims=e65536h512d4096w16777216relu16"], "choose a smaller model"),
        (["model.dims=e99999999999999999999"], "from 1 to 65536"),
        ([*SMALLEST, *LARGEST], "choose a smaller model"),
        (["data.train=ids.bin", "data.vocab_size=16M", "train.batch=1k"], "training needs"),
        (["train.steps=1e18"], "train.steps"),
        (["train.batch=16M", "train.length=1k"], "tokens a step"),
        (["train.batch=16M", "train.length=100"], "training needs"),
        (["train.length=16M"], "tokens"),
    ],
)
def test_oversized_settings_are_refused_at_once(refusal, tiny, changes, complaint):
    Path("ids.bin").write_bytes(bytes(40_000))
    assert complaint in refusal("train", tiny, *changes)


def test_a_pattern_that_backtracks_without_end_is_refused_at_once(refusal):
    tokenizer = json.loads(tokenizer_with_id(0))
    split = {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "(a|aa)+[bc]"}}
    steps = [split, tokenizer["pre_tokenizer"]]
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    model_files.write_json("slow.json", tokenizer)
    Path("a.txt").write_text("a" * 100)
    assert "backtracks" in refusal("tokenize", "a.txt", "--tokenizer", "slow.json", "--json")


@pytest.mark.skipif(not FULL, reason="it is one of the slow sweeps")
def test_resident_memory_is_flat_over_10000_steps(octet, tiny, sanitized):
    if sanitized:
        pytest.skip("AddressSanitizer holds freed memory back, and finds leaks itself")
    often = ["train.eval_every=100", "run.save_every=250", "run.tensorboard=true"]
    often += ["run.sample_prompt=the", "run.sample_tokens=2"]
    command = octet.command("train", tiny, *SMALLEST, *often, "train.steps=1M")
    peaks = {}  # in kB, by step
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if saved := re.match(r"saved run/step-(\d+)", line):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks[int(saved[1])] = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
            if 12_000 in peaks:
                process.kill()
                break
    print(peaks)
    assert len(runs.metrics()) >= 12_000
    # The smallest allocation takes 32 bytes, so a leak in each step would add 320 kB.
    assert peaks[12_000] - peaks[2_000] < 160


def peak_bytes(command):
    """A child's peak includes its parent's before the exec, so the parent is a small one."""
    parent = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print('', resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    printed = subprocess.check_output([sys.executable, "-S", "-c", parent, *command])
    return 1024 * int(printed.split()[-1])


def test_inference_in_int8_holds_little_over_a_byte_for_each_parameter(octet, sanitized):
    if sanitized:
        pytest.skip("AddressSanitizer holds freed memory back")
    Path("text.txt").write_text("to be, or not to be " * 3)
    counts = []
    for layers, vocab in ((1, 259), (9, 4000)):
        tensors = model_files.write_random_llama(
            f"model{layers}",
            hidden_size=512,
            intermediate_size=1024,
            num_hidden_layers=layers,
            vocab_size=vocab,
        )
        counts.append(sum(tensor.size for tensor in tensors.values()))
    settings = ["precision.matmul=int8", "data.tokenizer=bytes", "run.device=cpu"]
    for model in ("model1", "model9"):  # finding the outliers would set the small one's peak
        octet.run("generate", model, "--tokens", 1, *settings)
    for command in (["generate", "--tokens", 2], ["eval", "--data", "text.txt", "--length", 64]):
        small, large = (
            peak_bytes(octet.command(command[0], model, *command[1:], *settings))
            for model in ("model1", "model9")
        )
        assert 0.7 < (large - small) / (counts[1] - counts[0]) < 1.5
