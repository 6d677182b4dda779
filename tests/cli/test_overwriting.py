"""No command changes a file that octet did not write, and none leaves half of its own."""

import json
import os
from pathlib import Path

import pytest
from support import runs

ROWS = "".join(json.dumps({"step": i, "text": f"row {i} of mine"}) + "\n" for i in range(1, 300))
VOCAB = ["vocab", "text.txt", "--size", 260, "--out"]
TOKENIZE = ["tokenize", "text.txt", "--tokenizer=bytes", "--out"]


def write(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def refusal(octet, *arguments):
    before = runs.contents(".")
    message = octet.refuses(*arguments)
    assert runs.contents(".") == before
    return message


@pytest.mark.parametrize(
    "name",
    [
        "samples.jsonl",
        "metrics.jsonl",
        "config.octet.cfg",
        "best",
        "best/model.safetensors",
        "best.partial/state.json",
        "step-00000006.partial/model.safetensors",
    ],
)
@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_a_run_does_not_start_on_top_of_a_users_file(octet, tiny, name, resume):
    write(name, ROWS)
    assert "octet did not write" in refusal(octet, "train", tiny, "run.dir=.", *resume)


def test_a_run_does_not_write_into_its_data(octet, tiny):
    write("samples.jsonl", ROWS)
    assert "run's data" in refusal(octet, "train", "--data", "samples.jsonl", "run.dir=.")


def test_a_file_that_a_user_adds_to_a_run_is_not_cut_back(octet, tiny):
    octet.run("train", tiny, "run.stop_after=2")
    write("run/samples.jsonl", '{"text": "mine"}\n')
    assert "octet did not write" in refusal(octet, "train", tiny, "--resume")


@pytest.mark.parametrize("copied", [False, True])
def test_a_users_config_in_the_run_folder_is_left_alone(octet, tiny, copied):
    octet.run("train", tiny)
    write("config.cfg", Path("run/config.cfg" if copied else tiny).read_text() + "# mine\n")
    write("config.cfg.partial")
    before = runs.contents(".")
    for stop in (1, 2):
        octet.run("train", "config.cfg", "run.dir=.", f"run.stop_after={stop}", "--resume")
    assert runs.contents(".").items() >= before.items()
    octet.run("train", "config.octet.cfg", "--resume")
    assert runs.model_bytes(".") == runs.model_bytes()


def test_a_users_files_in_checkpoints_and_in_the_best_stay(octet, tiny):
    arguments = ["train", tiny, "--resume", "run.keep=1", "run.save_every=1", "train.eval_every=1"]
    octet.run(*arguments, "run.stop_after=2")
    names = ["run/step-00000002/model.gguf", "run/best/notes/today.txt"]
    for name in names:
        write(name)
    octet.run(*arguments)
    assert (runs.steps(), runs.best()["step"]) == ([2, 6], 6)
    assert [Path(name).read_text() for name in names] == ["mine", "mine"]


@pytest.mark.parametrize(
    ("command", "out"),
    [
        (VOCAB, "a.txt"),
        (["report", "run", "--out"], "a.html"),
        (["report", "run", "--out"], "a.svg"),
    ],
)
def test_only_force_replaces_a_users_file(octet, tiny, command, out):
    octet.run("train", tiny)
    write(out)
    write(f"{out}.partial")
    Path(f"link-{out}").symlink_to(out)
    for name in (out, f"link-{out}"):
        assert "--force" in refusal(octet, *command, name)
    octet.run(*command, f"link-{out}", "--force")
    assert Path(out).read_text() != "mine"
    assert Path(f"link-{out}").is_symlink()
    assert Path(f"{out}.partial").read_text() == "mine"


def test_a_report_is_made_again_but_a_tokenizer_is_not(octet, tiny):
    octet.run("train", tiny)
    for out in ["a.html", "a.svg"] * 2:
        octet.run("report", "run", "--out", out)
    octet.run(*VOCAB, "model/tokenizer.json")
    assert "--force" in refusal(octet, *VOCAB, "model/tokenizer.json")


@pytest.mark.usefixtures("tiny")
def test_force_replaces_no_input_and_nothing_but_a_file(octet):
    os.link("text.txt", "same.txt")
    os.mkfifo("pipe")
    Path("dangling").symlink_to("absent")
    for out, words in [("same.txt", "inputs"), ("pipe", "regular file"), ("dangling", "nowhere")]:
        assert words in refusal(octet, *VOCAB, out, "--force")


@pytest.mark.usefixtures("tiny")
def test_tokenize_clears_only_its_own_unfinished_shards(octet):
    write("shards/tokenize.unfinished")
    assert "did not write" in refusal(octet, *TOKENIZE, "shards")
    write("shards/tokenize.unfinished", "`octet tokenize` has not finished writing these shards.\n")
    write("shards/mine.tokens.zst")
    assert "already holds shards" in refusal(octet, *TOKENIZE, "shards")


@pytest.mark.parametrize(
    "command",
    [
        TOKENIZE,
        VOCAB,
        ["report", "run", "--out"],
        ["export", "run"],
        ["export", "run", "--format=gguf"],
    ],
)
def test_a_limit_on_file_size_is_an_error_that_leaves_nothing(octet, tiny, command):
    octet.run("train", tiny, *runs.SMALLEST)
    before = sorted(Path().rglob("*"))
    done = octet.run(*command, "new/below/a.html", status=1, preexec_fn=runs.file_size_limit(500))
    assert "File too large" in done.stderr
    assert sorted(Path().rglob("*")) == before
