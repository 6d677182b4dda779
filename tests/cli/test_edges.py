"""Start tokens, end tokens, and where attention is cut."""

import shutil
from pathlib import Path

import pytest
from support import runs
from support.model_files import read_gguf, read_json
from support.tokenizer_folders import (
    END,
    ROBERTA,
    SAMPLES,
    START,
    STARTS,
    TURN,
    ids_of,
    template,
    write_model,
    write_rows,
    write_tokenizer,
)

A, B = ord("a"), ord("b")
EXACT = [*runs.FP32, "run.device=cpu", "run.threads=1"]


def nats(octet, model, data, *settings):
    score = octet.json("eval", model, "--data", data, *EXACT, *settings)
    return score["loss"] * score["tokens"]


@pytest.mark.parametrize(
    ("processor", "config", "texts", "ids"),
    [
        (None, {}, ["a", "b"], [A, END, B]),
        (None, {"eos_token": "<turn>"}, ["a", "b"], [A, TURN, B]),
        (None, {}, ["a<|endoftext|>", "b<|endoftext|>"], [A, END, B, END]),
        (None, {"bos_token": "<s>", "add_bos_token": True}, ["a"], [A]),
        (STARTS, {"add_bos_token": False}, ["a", "b"], [START, A, END, START, B]),
        (STARTS, {}, ["<s>a", "b"], [START, A, END, START, B]),
        (ROBERTA, {}, ["a", "b"], [START, A, END, START, B, END]),
        (template("<s>", "<turn>", "$", "<turn>"), {}, ["a"], [START, TURN, A, TURN]),
    ],
)
def test_the_tokens_around_documents(octet, processor, config, texts, ids):
    write_model("m", processor, **config)
    assert ids_of(octet, "m", *texts) == ids
    octet.run("tokenize", "rows.jsonl", "--tokenizer=m", "--out=shards")
    for data in ["rows.jsonl", "shards"] if len(ids) > 1 else []:
        assert octet.json("eval", "m", "--data", data, *EXACT)["tokens"] == len(ids) - 1


def test_training_has_the_end_of_its_last_document(octet, tiny):
    write_tokenizer("t", STARTS)
    data = [f"data.train={write_rows('rows.jsonl', ['a'])}", "data.tokenizer=t"]
    assert "has 3 tokens" in octet.refuses("train", tiny, *data)
    assert "has 1 tokens" in octet.refuses("train", tiny, *data, "data.edges=token")


def test_a_long_text_starts_once(octet):
    write_tokenizer("t", STARTS)
    for name in ["1.txt", "2.txt"]:
        Path(name).write_text(f"The tide came in at {name}. " * 30_000)
    ids = octet.json("tokenize", "1.txt", "2.txt", "--tokenizer=t", "--threads=2")["ids"]
    assert (ids.count(START), ids.count(END)) == (2, 1)
    assert ids[0] == ids[ids.index(END) + 1] == START


def test_a_start_token_that_separates_documents_is_not_doubled(octet):
    write_tokenizer("t", STARTS)
    rows = write_rows("rows.jsonl", ["a", "b"])
    ids = octet.json("tokenize", rows, "--tokenizer=t", "--document-token", START)["ids"]
    assert ids == [START, A, START, B]


@pytest.mark.parametrize("processor", [None, STARTS])
@pytest.mark.parametrize("data", ["rows.jsonl", "shards"])
def test_an_end_token_inside_a_row_cuts_nothing(octet, processor, data):
    write_model("m", processor)
    write_rows("rows.jsonl", ["the tide<|endoftext|>the boats"])
    octet.run("tokenize", "rows.jsonl", "--tokenizer=m", "--out=shards")
    whole = nats(octet, "m", data, "data.mask_documents=false")
    assert nats(octet, "m", data) == whole
    assert nats(octet, "m", data, f"data.document_token={END}") != pytest.approx(whole, abs=0.01)


@pytest.mark.parametrize("tokenizer", ["bytes", "ends", "starts"])
def test_a_row_sees_nothing_of_the_one_before(octet, tokenizer):
    """What the last two tokens cost does not depend on the first row."""
    write_model("m", STARTS if tokenizer == "starts" else None)
    settings = []
    if tokenizer == "bytes":
        Path("m/tokenizer.json").unlink()
        settings = ["data.tokenizer=bytes"]

    def cost(first, *more):
        long, short = (
            nats(octet, "m", write_rows("rows.jsonl", [first, last]), *settings, *more)
            for last in ["x1y", "x"]
        )
        return long - short

    assert cost("the tide") == pytest.approx(cost("boats"), abs=1e-3)
    unmasked = "data.mask_documents=false"
    assert cost("the tide", unmasked) != pytest.approx(cost("boats", unmasked), abs=1e-2)


@pytest.mark.parametrize("processor", [None, STARTS, ROBERTA])
def test_shards_train_as_their_text_does(octet, tiny, processor):
    """There are several frames and files, and rows with an end token inside."""
    write_tokenizer("t", processor)
    write_rows("rows.jsonl", [f"{i}<|endoftext|>{i * i}" for i in range(9000)])
    octet.run("tokenize", "rows.jsonl", "--tokenizer=t", "--out=shards", "--shard-tokens=50001")
    octet.run("train", tiny, "data.train=rows.jsonl", "data.tokenizer=t", "train.batch=32")
    octet.run("train", tiny, "data.train=shards", "run.dir=other", "train.batch=32")
    assert runs.model_bytes() == runs.model_bytes("other")


def test_a_prompt_starts_as_a_document_does(octet):
    write_model("m", STARTS)
    write_model("bare")

    def continuation(model, prompt):
        flags = ["--prompt", prompt, "--temperature=0", "--tokens=8"]
        return octet.json("generate", model, *flags, *EXACT)["ids"]

    started = continuation("bare", "<s>a")
    assert continuation("m", "a") == continuation("m", "<s>a") == started
    assert continuation("bare", "a") != started
    assert continuation("m", "") == continuation("bare", "<s>")


def test_a_resumed_run_keeps_its_edges(octet, tiny):
    write_tokenizer("t", STARTS, eos_token="<turn>")
    write_rows("rows.jsonl", [f"{i}<|endoftext|>{i * i}" for i in range(200)])
    data = [tiny, "data.train=rows.jsonl", "data.tokenizer=t"]
    octet.run("train", *data, "run.dir=rows")
    octet.run("train", *data, "run.dir=whole", "data.edges=token")
    octet.run("train", *data, "run.stop_after=3", "data.edges=token")
    assert "data has changed" not in octet.run("train", *data, "--resume").stderr
    assert runs.model_bytes() == runs.model_bytes("whole") != runs.model_bytes("rows")
    octet.run("export", "run", "out")
    assert ids_of(octet, "out", "a") == [A]


def test_a_checkpoint_that_names_no_edges_has_those_of_its_time(octet, tiny):
    write_tokenizer("t", STARTS)
    octet.run("train", tiny, "data.tokenizer=t")
    rows = write_rows("rows.jsonl", ["a", "b"])
    assert octet.json("eval", "run", "--data", rows)["tokens"] == 4
    settings = runs.state()["settings"]
    del settings["data.edges"]
    runs.edit_state(settings=settings, checksums=None)
    assert octet.json("eval", "run", "--data", rows)["tokens"] == 2


def test_shards_of_version_1_make_a_model_without_a_start_token(octet, tiny):
    """The sample is of the rows "a<|endoftext|>b" and "The tide", 20 times, under STARTS."""
    shard = shutil.copy(SAMPLES / "version1-unstarted.tokens.zst", ".")
    log = octet.run("train", tiny, *runs.LLAMA, f"data.train={shard}", "data.val_fraction=0").stderr
    assert "start token" not in log
    rows = write_rows("old.jsonl", ["a<|endoftext|>b", "The tide"] * 20)
    assert nats(octet, "run", shard) == nats(octet, "run", rows)
    octet.run("export", "run", "out")
    octet.run("export", "run", "out.gguf")
    assert ids_of(octet, "out", "a") == [A]
    assert not read_json("out/tokenizer_config.json")["add_bos_token"]
    assert not read_gguf("out.gguf")[0]["tokenizer.ggml.add_bos_token"]

    write_model("m", STARTS)
    assert "lack the start token" in octet.run("eval", "m", "--data", shard).stderr


def test_a_shard_of_version_2_equals_its_text(octet):
    """The sample is of the same rows, and is never to be written again."""
    write_model("m", STARTS)
    rows = write_rows("rows.jsonl", ["a<|endoftext|>b", "The tide"] * 20)
    assert nats(octet, "m", SAMPLES / "version2.tokens.zst") == nats(octet, "m", rows)
