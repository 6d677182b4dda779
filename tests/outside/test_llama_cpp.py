"""GGUF exports in llama.cpp."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import export_samples as samples
from support import runs
from support.export_samples import CPU
from support.model_files import write_json, write_random_llama
from tokenizers import Regex, Tokenizer, pre_tokenizers

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PROMPT = "Round the rugged rock the ragged rascal ran."


def llama_cpp(program, *arguments):
    """What the program prints for out.gguf."""
    folders = [
        os.environ.get("OCTET_LLAMA_CPP", f"{sys.prefix}/llama.cpp/bin"),
        *os.get_exec_path(),
    ]
    path = shutil.which(program, path=os.pathsep.join(folders))
    if path is None:
        pytest.skip(f"{program} is not in OCTET_LLAMA_CPP or on the PATH")
    command = [path, "--model", "out.gguf", "--no-escape", *arguments]
    done = subprocess.run(command, input=b"", capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


def complete(prompt, *arguments):
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    plain = ["--temp", "0", "--threads", "1", "--no-warmup", "--no-display-prompt", "--simple-io"]
    options = ["--prompt", prompt, "--predict", "64", "--ctx-size", "256", *exact, *plain]
    return llama_cpp("llama-completion", *options, *arguments).removesuffix(b"\n\n")


def greedy(octet, model, prompt):
    flags = ["--prompt", prompt, "--temperature=0", "--tokens=64", *runs.FP32, *CPU]
    return octet.json("generate", model, *flags)


def assert_same_ids(octet, tokenizer):
    ours = samples.octet_ids(octet, tokenizer)
    assert json.loads(llama_cpp("llama-tokenize", "--ids", "--file", "awkward.txt")) == ours


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe"])
def test_our_tokenizers_give_the_same_ids(octet, tokenizer):
    vocab = samples.learn_tokenizer(octet, samples.CHAT_TOKENS["chatml"])
    write_random_llama("llama", vocab_size=vocab + 3)
    octet.run("export", "llama", "out.gguf", f"data.tokenizer={tokenizer}")
    assert_same_ids(octet, tokenizer)


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_the_pattern_of_llama_3_gives_the_same_ids(octet, ignore_merges):
    write_random_llama("llama", vocab_size=samples.learn_tokenizer(octet))
    tokenizer = Tokenizer.from_file("bpe/tokenizer.json")
    split = pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated")
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, spell])
    document = json.loads(tokenizer.to_str())
    # Words that no merge now reaches show whether a whole word is looked up first.
    document["model"] |= {
        "ignore_merges": ignore_merges,
        "merges": document["model"]["merges"][:30],
    }
    write_json("llama/tokenizer.json", document)
    octet.run("export", "llama", "out.gguf")
    assert_same_ids(octet, "llama")


@pytest.mark.parametrize("name", samples.LLAMAS)
def test_the_same_64_greedy_tokens(octet, name):
    write_random_llama("llama", **samples.LLAMAS[name] | {"vocab_size": 256})
    octet.run("export", "llama", "folder", "data.tokenizer=bytes")
    octet.run("export", "folder", "out.gguf")
    ids = greedy(octet, "folder", PROMPT)["ids"]
    assert len(ids) == 64
    assert len(set(ids)) > 16
    assert complete(PROMPT, "--no-conversation") == bytes(ids)


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [("chatml", "f32"), ("chatml", "q8_0"), ("llama3", "f16"), ("llama3", "bf16")],
)
def test_a_chat_tuned_export_answers_and_stops(octet, tiny, layout, dtype):
    samples.tune_for_chat(octet, tiny, layout)
    octet.run("export", "run", "out.gguf", "--dtype", dtype)
    for question, answer in samples.ANSWERS.items():
        reply = complete(question, "--conversation", "--single-turn", "--jinja").decode()
        assert reply.strip() == f"{answer} [end of text]"


def test_smollm2(octet):
    folder = samples.smollm2()
    octet.run("export", folder, "out.gguf")
    assert_same_ids(octet, folder)
    ours = greedy(octet, folder, "Once upon a time")
    assert len(ours["ids"]) == 64
    assert complete("Once upon a time", "--no-conversation").decode() == ours["text"]
    Path("out.gguf").unlink()  # half a gigabyte
