"""octet compare, and run.seconds. Nothing here depends on how fast the machine is."""

import json
import re
import signal
import statistics
import subprocess
from pathlib import Path

import pytest
from support.runs import checkpoint, metrics, state

MOMENT = ["--seconds", 0.05]
FORMATS = ["--vary", "precision.matmul=fp32,fp8"]


def test_a_time_budget_replaces_the_steps_and_the_schedule_follows_the_clock(octet, tiny):
    result = octet.json(
        "train", tiny, "run.seconds=0.4", "train.steps=1", "optimizer.warmup=0",
        "optimizer.tail=1", "optimizer.lr=0.01", "train.eval_every=0",
    )  # fmt: skip
    lines = metrics()
    assert result["step"] == lines[-1]["step"] == state()["step"]
    assert result["val_loss"] == lines[-1]["val_loss"]
    assert lines[-1]["seconds"] >= 0.4
    # The clock is read once more for the line, so the last but one may just have passed the budget.
    assert all(line["seconds"] < 0.4 for line in lines[:-2])
    starts = [0] + [line["seconds"] for line in lines[:-1]]
    for line, start in zip(lines, starts, strict=True):
        assert line["lr"] == pytest.approx(0.01 * max(0, 1 - start / 0.4), abs=1e-9)
    assert "complete" in octet.run("train", tiny, "run.seconds=0.4", "--resume").stderr


def test_each_variant_runs_with_each_seed_and_is_summarised(octet, tiny):
    done = octet.run("compare", tiny, *FORMATS, *MOMENT, "--seeds", 2, "train.seed=7", "--json")
    result = json.loads(done.stdout)
    assert re.findall(r"^run \d of 4: matmul=(\w+), seed (\d)", done.stderr, re.MULTILINE) == [
        ("fp32", "7"), ("fp8", "7"), ("fp8", "8"), ("fp32", "8"),
    ]  # fmt: skip
    assert result["dir"] == "runs/tiny-compare"
    assert not Path("run").exists()
    for run in result["runs"]:
        matmul = run["settings"]["precision.matmul"]
        assert run["dir"] == f"runs/tiny-compare/matmul={matmul}/seed-{run['seed']}"
        assert (run["state"], run["error"]) == ("finished", None)
        assert run["seconds"] >= 0.05
        last = metrics(run["dir"])[-1]
        assert (run["steps"], run["val_loss"]) == (last["step"], last["val_loss"])
        settings = state(run["dir"])["settings"]
        assert (settings["precision.matmul"], settings["train.seed"]) == (matmul, str(run["seed"]))
        assert run["emulated"] == (["fp8 matmuls"] if matmul == "fp8" else [])
    for index, variant in enumerate(result["variants"]):
        runs = result["runs"][2 * index : 2 * index + 2]
        for key in ["steps", "tokens_per_s", "loss", "val_loss"]:
            values = [run[key] for run in runs]
            slack = 1e-8 * max(values)  # JSON has ten digits
            assert variant[key] == pytest.approx(statistics.mean(values), abs=slack)
            assert variant[f"{key}_spread"] == pytest.approx(statistics.stdev(values), abs=slack)
    assert octet.json("report", result["dir"])["run_count"] == 4


def test_variants_start_from_the_same_weights_and_batch(octet, tiny):
    runs = octet.json("compare", tiny, "--vary", "optimizer.lr=0.01,0.02", *MOMENT)["runs"]
    octet.run("train", tiny, "train.steps=1")
    first = [metrics(folder)[0] for folder in [runs[0]["dir"], runs[1]["dir"], "run"]]
    assert len({(line["loss"], line["grad_norm"]) for line in first}) == 1
    assert first[1]["lr"] == 2 * first[0]["lr"]


def test_the_table_names_the_winner_and_what_is_emulated(octet, tiny):
    table = octet.run(
        "compare", tiny, "--vary", "precision.matmul=fp32,bf16", "--vary", "optimizer.lr=0,0.01",
        "run.isa=portable", "run.dir=out", *MOMENT,
    ).stdout  # fmt: skip
    heading, *rows = table.split("\n\n")[0].splitlines()
    assert heading.split() == [
        "precision.matmul", "optimizer.lr", "steps", "tokens/s", "loss", "val_loss",
    ]  # fmt: skip
    losses = {}
    for row in rows:
        matmul, lr, steps, _, _, val_loss, *remark = row.split()
        name = f"matmul={matmul},lr={lr}"
        last = metrics(f"out/{name}")[-1]
        losses[name] = last["val_loss"]
        assert (steps, val_loss) == (str(last["step"]), f"{last['val_loss']:.4f}")
        assert remark == (["emulated:", "bf16", "matmuls"] if matmul == "bf16" else [])
    assert len(losses) == 4
    assert f"{min(losses, key=losses.get)} has the lowest val_loss" in table


def test_a_recurrence_in_bf16_is_emulated(octet, tiny):
    elman = ["model.dims=auto", "model.arch=elman", "model.width=64", "precision.matmul=fp32"]
    vary = ["--vary", "precision.elementwise=fp32,bf16"]
    runs = octet.json("compare", tiny, *elman, "run.isa=portable", *vary, *MOMENT)["runs"]
    assert [run["emulated"] for run in runs] == [[], ["bf16 recurrence", "bf16 element-wise"]]


def test_any_value_gets_a_folder_and_nothing_is_overwritten(octet, tiny):
    vary = ["--vary", "train.freeze='', \"embed, 0\""]
    first = octet.json("compare", tiny, *vary, *MOMENT)
    assert [state(run["dir"])["settings"]["train.freeze"] for run in first["runs"]] == [
        "", '"embed, 0"',
    ]  # fmt: skip
    assert octet.json("compare", tiny, *vary, *MOMENT)["dir"] == "runs/tiny-compare-2"
    assert "exists" in octet.refuses("compare", tiny, *vary, *MOMENT, f"run.dir={first['dir']}")


def test_a_variant_that_diverges_does_not_stop_the_others(octet, tiny):
    result = octet.json("compare", tiny, "--vary", "optimizer.lr=1e300,0.01", *MOMENT, status=1)
    bad, good = result["runs"]
    assert (bad["state"], good["state"]) == ("failed", "finished")
    assert "diverged" in bad["error"]
    assert [variant["val_loss"] for variant in result["variants"]] == [None, good["val_loss"]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--vary", "precision.matmul"], "section.key=A,B"),
        (["--vary", "precision.matmull=int8"], "did you mean precision.matmul"),
        (["--vary", "precision.matmul=int8,int4"], '"int4" is not one of'),
        (["--vary", "precision.matmul=int8,"], "missing"),
        (["--vary", "precision.matmul=int8,int8"], "listed twice"),
        ([*FORMATS, *FORMATS], "varied twice"),
        (["--vary", "train.steps=1,2"], "cannot vary"),
        (["--vary", "train.seed=1,2", "--seeds", 2], "cannot vary"),
        (["--vary", "data.train=text.txt,absent.txt"], "absent.txt"),
        (["--vary", "train.length=16,1M"], "length=1M"),
        (["--vary", "model.dims=e128h1d2w8,e65536h512d1024w8"], "memory"),
        (["--vary", "run.device=cpu,cuda:99"], "device=@2"),
        ([*FORMATS, "run.dir=text.txt"], "text.txt"),
    ],
)
def test_every_variant_is_checked_before_any_trains(octet, tiny, arguments, words):
    assert words in octet.refuses("compare", tiny, *arguments, *MOMENT)


def test_ctrl_c_saves_the_run_under_way_and_starts_no_other(octet, tiny):
    command = octet.command("compare", tiny, *FORMATS, "--seconds", 3600, "--json")
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("step "))
        process.send_signal(signal.SIGINT)
        result = json.loads(process.communicate(timeout=600)[0])
    assert process.returncode == 128 + signal.SIGINT
    (run,) = result["runs"]
    assert run["state"] == "stopped"
    assert checkpoint(run["dir"], run["steps"]).is_dir()
    assert [variant["finished"] for variant in result["variants"]] == [0, 0]
    assert [path.name for path in Path(result["dir"]).iterdir()] == ["matmul=fp32"]


def test_equal_steps_give_what_train_gives(octet, tiny):
    result = octet.json("compare", tiny, *FORMATS, "--steps", 3)
    assert [run["steps"] for run in result["runs"]] == [3, 3]
    alone = octet.json("train", tiny, "train.steps=3", "precision.matmul=fp8")
    assert result["runs"][1]["val_loss"] == alone["val_loss"]
    assert "--steps" in octet.refuses("compare", tiny, *FORMATS)
    assert "train.steps" in octet.refuses("compare", tiny, *FORMATS, "--steps", 3, "train.steps=4")
    assert "--steps" in octet.refuses("compare", tiny, *FORMATS, *MOMENT, "--steps", 3)


@pytest.mark.usefixtures("tiny")
def test_data_alone_is_sized_for_each_variant_as_train_sizes_it(octet):
    options = ["--data", "text.txt", "run.device=cpu"]
    result = octet.json("compare", *options, "--vary", "model.arch=tscale,llama", "--steps", 2)
    assert result["dir"] == "runs/text-compare"
    alone = octet.json("train", *options, "model.arch=llama", "train.steps=2")
    assert result["runs"][1]["val_loss"] == alone["val_loss"]
    assert "--data" in octet.refuses("compare", *FORMATS, "--steps", 2)
