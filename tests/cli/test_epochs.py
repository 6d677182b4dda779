"""train.epochs, and the length and the number of passes that a fine-tune gets by default."""

import json
import re
from pathlib import Path

import pytest
from support import runs

CPU = ["run.device=cpu", "run.threads=1"]


def write_examples(sizes):
    rows = [{"prompt": "q" * (size - 10), "completion": "a" * 10} for size in sizes]
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def plan(octet, *arguments):
    """The settings, with the epochs that they come to and the messages."""
    done = octet.run("train", *arguments, *CPU, "--dry-run", "--json")
    epochs = float(re.search(r"\(([\d.]+) epochs\)", done.stderr)[1])
    return json.loads(done.stdout)["settings"] | {"epochs": epochs, "log": done.stderr}


@pytest.fixture(params=[[], ["finetune"]], ids=["no config", "finetune.cfg"])
def tuning(octet, tiny, request):
    """The arguments that tune a small model on a.jsonl."""
    octet.run("train", tiny, *runs.LLAMA, "train.steps=1", "run.dir=base")
    return [*request.param, "--data", "a.jsonl", "model.init=base"]


@pytest.mark.parametrize("epochs", [0.5, 2, 7])
def test_epochs_replace_the_steps_of_a_config(octet, tiny, epochs):
    assert plan(octet, tiny, f"train.epochs={epochs}")["epochs"] == pytest.approx(epochs, abs=0.02)
    alone = plan(octet, "--data", "text.txt", f"train.epochs={epochs}")
    assert alone["epochs"] == pytest.approx(epochs, abs=0.05)


def test_steps_replace_the_epochs_of_a_config_and_both_are_refused(octet, tiny):
    config = Path(tiny).read_text()
    Path(tiny).write_text(config.replace("steps = 6", "epochs = 2"))
    assert plan(octet, tiny, "train.steps=5")["train.steps"] == "5"
    assert "set one of them" in octet.refuses("train", tiny, "train.steps=5", "train.epochs=1")
    Path(tiny).write_text(config.replace("steps = 6", "steps = 6\nepochs = 2"))
    assert "set one of them" in octet.refuses("train", tiny)


def test_a_run_of_epochs_resumes_and_can_be_lengthened(octet, tiny):
    steps = octet.json("train", tiny, "train.epochs=0.1", "run.dir=whole")["step"]
    octet.run("train", tiny, "train.epochs=0.1", "run.stop_after=3")
    octet.run("train", tiny, "train.epochs=0.1", "--resume")
    assert runs.model_bytes("run") == runs.model_bytes("whole")
    assert octet.json("train", tiny, "train.epochs=0.2", "--resume")["step"] >= 2 * steps - 1
    assert "already past" in octet.refuses("train", tiny, "train.epochs=0.1", "--resume")


@pytest.mark.parametrize(
    ("sizes", "length"),
    [([40] * 300, 512), (range(450, 1900, 7), 1920), ([100] * 299 + [7000], 512)],
    ids=["short", "long", "one outlier"],
)
def test_a_fine_tune_holds_its_examples_and_takes_three_passes(octet, tuning, sizes, length):
    write_examples(sizes)
    settings = plan(octet, *tuning)
    assert int(settings["train.length"]) == length
    assert ("warning: of" in settings["log"]) == (max(sizes) > length)
    assert settings["epochs"] == pytest.approx(3, abs=0.1)
    assert int(settings["train.steps"]) >= 50
    assert int(settings["optimizer.warmup"]) < int(settings["train.steps"]) / 3


def test_losing_examples_is_refused_unless_the_length_was_set(octet, tuning):
    write_examples([100] * 97 + [9001] * 3)
    message = octet.refuses("train", *tuning)
    assert re.search(r"3 of the 100 examples are longer than 8192.*train.length=900\d", message)
    assert "3 left out" in plan(octet, *tuning, "train.length=128")["log"]


def test_any_config_without_a_length_holds_its_examples(octet, tiny):
    write_examples([600] * 20)
    Path(tiny).write_text(Path(tiny).read_text().replace("length = 16\n", ""))
    assert plan(octet, tiny)["train.length"] == "128"
    assert plan(octet, tiny, "--data", "a.jsonl")["train.length"] == "640"


def test_a_resumed_fine_tune_keeps_what_was_chosen(octet, tuning):
    write_examples([100] * 12)
    steps = octet.json("train", *tuning, *CPU, "run.dir=whole")["step"]
    folder = octet.json("train", *tuning, *CPU, "run.stop_after=2")["dir"]
    done = octet.run("train", *tuning, *CPU, "--resume", "--json")
    assert "changed" not in done.stderr
    assert json.loads(done.stdout)["step"] == steps
    assert runs.model_bytes(folder) == runs.model_bytes("whole")


@pytest.mark.parametrize("budget", ["--steps=2", "--seconds=0.2"])
def test_compare_gives_a_fine_tune_its_own_budget(octet, tuning, budget):
    write_examples([100] * 40)
    octet.run("compare", *tuning, *CPU, "--vary=optimizer.lr=1e-4,1e-3", budget, "run.dir=c")
    folders = [path.parent for path in Path("c").rglob("metrics.jsonl")]
    assert len(folders) == 2
    for state in map(runs.state, folders):
        assert state["settings"]["train.length"] == "512"
        assert (
            state["step"] == 2 if "steps" in budget else state["settings"]["run.seconds"] == "0.2"
        )
