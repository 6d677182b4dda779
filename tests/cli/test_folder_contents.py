"""What Hugging Face folders hold besides a shape and weights, and that none of it is lost."""

import os
import random
import re
import subprocess
from pathlib import Path

import pytest
from safetensors.numpy import save_file
from support import runs
from support.model_files import read_gguf, read_json, write_json, write_random_llama
from support.tokenizer_folders import (
    IDS,
    ROBERTA,
    VOCAB,
    ids_of,
    template,
    write_model,
    write_rows,
    write_tokenizer,
)

NEW = max(IDS.values()) + 1
EXACT = [*runs.FP32, "run.device=cpu", "run.threads=1"]
TUNING = ["model.init=m", "train.steps=1", "train.batch=1", "train.length=8", "run.dir=run", *EXACT]


def tune(octet, *settings):
    rows = write_rows("tune.jsonl", ["The tide came in."] * 40)
    return octet.run("train", "--data", rows, *TUNING, *settings)


@pytest.mark.parametrize("number", [int(1e30), -(2**63) - 1, float("inf"), float("nan")])
def test_any_number_that_python_writes_is_read(octet, number):
    odd = {"unused": [number], "text": 'a \\" NaN 1000000000000000000000'}
    write_model("m", files={"generation_config.json": odd}, model_max_length=number)
    write_json("m/config.json", read_json("m/config.json") | odd)
    octet.run("export", "m", "out")
    assert read_json("out/generation_config.json")["text"] == odd["text"]


def test_nan_is_no_default(octet):
    write_random_llama("m", rope_theta=float("nan"))
    assert "rope_theta must be a number" in octet.refuses("export", "m", "out")


@pytest.mark.parametrize(
    "declared",
    [
        {"pad_token": "<new>"},
        {"additional_special_tokens": ["<new>"]},
        {"added_tokens_decoder": {str(NEW): {"content": "<new>"}}},
        {"files": {"added_tokens.json": {"<new>": NEW}}},
        {"files": {"special_tokens_map.json": {"mask_token": {"content": "<new>"}}}},
    ],
)
def test_a_token_of_a_side_file_reaches_checkpoints_and_exports(octet, declared):
    write_model("m", **declared)
    tune(octet, "data.tokenizer=m")
    octet.run("export", "run", "out")
    octet.run("export", "run", "out.gguf")
    assert ids_of(octet, "m", "<new>") == ids_of(octet, "out", "<new>") == [NEW]
    assert read_gguf("out.gguf")[0]["tokenizer.ggml.tokens"][NEW] == "<new>"


def test_shards_of_the_tokenizer_json_alone_still_serve(octet):
    write_tokenizer("bare")
    write_model("m", pad_token="<new>")
    rows = write_rows("rows.jsonl", ["The tide"])
    octet.run("tokenize", rows, "--tokenizer=bare", "--out=shards")
    scores = [octet.json("eval", "m", "--data", data, *EXACT) for data in [rows, "shards"]]
    assert scores[0] == scores[1]


def test_a_declared_token_that_the_model_lacks_stays_text(octet):
    names = [f"<{i}>" for i in range(VOCAB - NEW + 1)]
    write_model("m", additional_special_tokens=names)
    rows = write_rows("rows.jsonl", [names[0] + names[-1]])
    score = octet.json("eval", "m", "--data", rows, "data.tokenizer=m", *EXACT)
    assert score["tokens"] == len(names[-1])


@pytest.mark.parametrize("same", [False, True])
def test_tied_layers_that_differ_are_untied(octet, same):
    tensors = write_random_llama("m", tie_word_embeddings=True)
    embedding = tensors["model.embed_tokens.weight"]
    head = embedding.copy()
    head[-1, -1] += not same
    save_file(tensors | {"lm_head.weight": head}, "m/model.safetensors")
    octet.run("export", "m", "out")
    assert read_json("out/config.json")["tie_word_embeddings"] == same


def test_end_tokens_defaults_and_templates_last_through_tuning(octet):
    generation = {"eos_token_id": [*IDS.values(), *range(8)], "do_sample": True}
    generation |= {"temperature": 0.5, "top_k": 7, "num_beams": 2}
    write_model("m", files={"generation_config.json": generation}, image_token="<halt>")
    Path("m/additional_chat_templates").mkdir()
    Path("m/chat_template.jinja").write_bytes(b"usual\r\n")
    Path("m/additional_chat_templates/tool_use.jinja").write_text("tools")
    tune(octet, "data.tokenizer=m")
    assert "token" not in octet.run("export", "run", "out").stderr
    assert read_json("out/generation_config.json").items() >= generation.items()
    config = read_json("out/tokenizer_config.json")
    assert config["image_token"] == "<halt>"
    assert config["chat_template"] == [
        {"name": "default", "template": "usual\n"},
        {"name": "tool_use", "template": "tools"},
    ]

    log = octet.run("export", "run", "out.gguf").stderr
    keys = read_gguf("out.gguf")[0]
    kept = [keys[f"tokenizer.ggml.{name}_token_id"] for name in ["eos", "eot", "eom"]]
    assert kept == generation["eos_token_id"][:3]
    assert all(f"(id {id})" in log for id in generation["eos_token_id"][3:])
    assert (keys["general.sampling.temp"], keys["general.sampling.top_k"]) == (0.5, 7)
    assert "num_beams" in log
    assert keys["tokenizer.chat_templates"] == ["tool_use"]
    assert keys["tokenizer.chat_template.tool_use"] == "tools"


def test_a_tuned_model_stops_at_every_end_token_of_its_base(octet):
    write_model("m")
    flags = ["--prompt=a", "--temperature=0", "--tokens=4", *EXACT]
    first = octet.json("generate", "m", *flags)["ids"][0]
    write_json("m/generation_config.json", {"eos_token_id": [*IDS.values(), first]})
    tune(octet, "optimizer.lr=1e-9")
    assert octet.json("generate", "run", *flags)["ids"] == []


def test_too_many_end_tokens_are_refused(octet):
    write_model("m", files={"generation_config.json": {"eos_token_id": list(range(65))}})
    assert "limit of 64" in octet.refuses("export", "m", "out")


def test_gguf_says_what_goes_around_a_text_or_is_refused(octet):
    write_model("m", ROBERTA)
    octet.run("export", "m", "out.gguf")
    keys = read_gguf("out.gguf")[0]
    assert keys["tokenizer.ggml.add_bos_token"]
    assert keys["tokenizer.ggml.add_eos_token"]
    write_model("m", template("<s>", "<turn>", "$"))
    assert "--format hf" in octet.refuses("export", "m", "other.gguf")


def test_an_export_of_bytes_is_bytes_until_it_gains_a_token(octet):
    write_random_llama("m")
    octet.run("export", "m", "out", "data.tokenizer=bytes")
    assert octet.json("info", "out")["tokenizer"] == "bytes"
    tokenizer = read_json("out/tokenizer.json")
    write_json(
        "out/tokenizer.json", tokenizer | {"added_tokens": [{"id": 256, "content": "<new>"}]}
    )
    rows = write_rows("rows.jsonl", ["ÿ<new>"])
    assert ids_of(octet, "out", "ÿ<new>") == [*"ÿ".encode(), 256]
    assert octet.json("eval", "out", "--data", rows, *EXACT)["tokens"] == 2


@pytest.mark.parametrize("out", ["out/tokenizer_config.json", "out.gguf"])
def test_a_failed_allocation_loses_nothing_in_silence(octet, out):
    files = {"added_tokens.json": {"<a>": NEW}, "generation_config.json": {"top_k": 7}}
    files["special_tokens_map.json"] = {"pad_token": "<b>", "additional_special_tokens": ["<c>"]}
    write_model("m", ROBERTA, files, chat_template=[{"name": "tool_use", "template": "tools"}])
    Path("m/chat_template.jinja").write_text("usual")
    faulty = type(octet)(octet.program.with_name("octet-faulty"))

    def export(place):
        # A parse that runs out of memory loses what it has built.
        fault = {"OCTET_FAULT": f"allocation {place}", "ASAN_OPTIONS": "detect_leaks=0"}
        command = faulty.command("export", "m", Path(out).parts[0], "--force")
        return subprocess.run(command, env=os.environ | fault, capture_output=True, text=True)

    calls = int(re.search(r"calls (\d+)", export(0).stderr)[1])
    expected = Path(out).read_bytes()
    for place in random.Random(1).sample(range(1, calls + 1), 2000 if runs.FULL else 20):
        done = export(place)
        assert done.returncode == 0 or re.search("^octet: .*memory", done.stderr, re.MULTILINE)
        assert done.returncode in (0, 1, 2), (place, done.stderr)
        assert Path(out).read_bytes() == expected, place
