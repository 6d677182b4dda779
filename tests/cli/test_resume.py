"""Checkpoints: stopping and going on, signals, damage and divergence."""

import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import runs
from support.runs import FP32, FULL, LLAMA


def repeatable(lines):
    """Metrics without their times."""
    return [{**line, "tokens_per_s": 0, "seconds": 0} for line in lines]


@pytest.mark.parametrize(
    "settings",
    [
        ["precision.matmul=int8", "train.token_drop=0.1", "train.channel_drop=0.1"],
        ["precision.matmul=fp8", "precision.attention=fp8"],
        ["precision.matmul=fp16", "precision.attention=fp16", "optimizer.moments=bf16"],
        ["precision.matmul=bf16", "precision.attention=bf16", "optimizer.kind=adamw"],
        FP32,
        [*LLAMA, "optimizer.moments=bf16", "train.freeze=0"],
    ],
    ids=["int8", "fp8", "fp16", "bf16", "fp32", "llama"],
)
def test_20_steps_are_7_and_13(octet, tiny, settings):
    arguments = ["train", tiny, *settings, "train.steps=20", "train.batch=2"]
    octet.run(*arguments, "run.dir=whole")
    assert octet.json(*arguments, "--resume", "run.stop_after=7")["step"] == 7
    assert "changed" not in octet.run(*arguments, "--resume", "run.threads=2").stderr
    assert runs.model_bytes() == runs.model_bytes("whole")
    assert repeatable(runs.metrics()) == repeatable(runs.metrics("whole"))


def test_a_finished_run_is_left_alone(octet, tiny):
    first = octet.json("train", tiny)
    assert "add --resume" in octet.refuses("train", tiny)
    again = octet.json("train", tiny, "--resume")
    assert (again["step"], again["loss"], again["val_loss"]) == (
        6,
        first["loss"],
        first["val_loss"],
    )
    assert len(runs.metrics()) == 6


def test_harmless_changes_are_logged(octet, tiny):
    octet.run("train", tiny, "precision.matmul=bf16")
    with Path("text.txt").open("a") as text:
        text.write("more")
    log = octet.run("train", tiny, "--resume", "train.steps=12", "optimizer.moments=bf16").stderr
    assert "changed train.steps from 6 to 12" in log
    assert "changed optimizer.moments from fp32 to bf16" in log
    assert "the learning rate jumps" in log
    assert "the data has changed" in log
    assert "bf16 matmuls" in log
    other = ["train.steps=14", "precision.matmul=fp8", "run.isa=portable"]
    log = octet.run("train", tiny, "--resume", *other).stderr
    assert "changed precision.matmul from bf16 to fp8" in log
    assert "cpu (portable" in log
    assert runs.steps() == [6, 12, 14]


def test_other_changes_are_refused(octet, tiny):
    octet.run("train", tiny, "run.stop_after=3")
    for change, complaint in [
        (
            "model.dims=e128h1d4w8",
            "is e128h1d4w8, but the model in run/step-00000003 has e128h1d2w8",
        ),
        ("data.vocab_size=300", "has 256 tokens"),
        ("optimizer.kind=adamw", "model.init=run/step-00000003"),
        ("train.freeze=0", "model.init=run/step-00000003"),
        ("train.steps=2", "already past"),
    ]:
        assert complaint in octet.refuses("train", tiny, "--resume", change)
    assert "changed" not in octet.run("train", tiny, "--resume", "model.dims=W8d2E128").stderr


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(b'"updates"') + 11 if path.suffix == ".json" else -5] ^= 2
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", flip_a_bit),
        ("optimizer.safetensors", lambda path: os.truncate(path, 1000)),
        ("state.json", flip_a_bit),
        ("state.json", Path.unlink),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(octet, tiny, name, damage):
    octet.run("train", tiny, "run.save_every=4")
    model, lines = runs.model_bytes(), runs.metrics()
    damage(runs.checkpoint() / name)
    with Path("run/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    log = octet.run("train", tiny, "--resume").stderr
    assert f"step-00000006/{name}" in log
    assert "resuming from run/step-00000004" in log
    assert runs.model_bytes() == model
    assert repeatable(runs.metrics()) == repeatable(lines)


def test_a_run_with_no_good_checkpoint_is_not_started_over(octet, tiny):
    octet.run("train", tiny)
    flip_a_bit(runs.checkpoint() / "model.safetensors")
    assert "is damaged" in octet.refuses("train", tiny, "--resume")


def test_a_newer_format_is_not_taken_for_damage(octet, tiny):
    octet.run("train", tiny, "run.save_every=4")
    runs.edit_state(version=99)
    assert "use a newer octet" in octet.refuses("train", tiny, "--resume")


def test_resume_from_deletes_nothing(octet, tiny):
    octet.run("train", tiny, "run.save_every=2")
    model = runs.model_bytes()
    octet.run("train", tiny, "--resume-from", 2, "train.skip_batches=5")
    assert (runs.steps(), runs.steps("run/set-aside")) == ([2, 6], [4, 6])
    assert runs.model_bytes("run/set-aside") == model != runs.model_bytes()
    assert [line["step"] for line in runs.metrics()] == [1, 2, 3, 4, 5, 6]


def test_pruning_spares_the_best_checkpoint(octet, tiny):
    arguments = ["train", tiny, "run.keep=2", "run.save_every=1", "train.eval_every=1"]
    octet.run(*arguments, "run.stop_after=2")
    octet.run(*arguments, "--resume", "optimizer.lr=30")
    best = min(runs.metrics(), key=lambda line: line["val_loss"])["step"]
    assert (best, runs.steps()) == (2, [2, 5, 6])


def test_pruning_spares_a_checkpoint_that_it_cannot_judge(octet, tiny):
    arguments = ["train", tiny, "--resume", "run.keep=2", "run.save_every=1", "data.val_fraction=0"]
    octet.run(*arguments, "run.stop_after=2")
    flip_a_bit(runs.checkpoint(step=1) / "state.json")
    assert "that checkpoint is not pruned" in octet.run(*arguments).stderr
    assert runs.steps() == [1, 5, 6]


def test_checkpoints_are_also_saved_by_time(octet, tiny):
    octet.run("train", tiny, "train.steps=2", "run.save_minutes=1e-9")
    assert runs.steps() == [1, 2]


def start_training(octet, *arguments):
    """Returns once the first step is done."""
    process = subprocess.Popen(
        octet.command("train", *arguments), stderr=subprocess.PIPE, text=True
    )
    for line in process.stderr:
        if line.startswith("step "):
            break
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_a_second_trainer_is_kept_out(octet, tiny, number):
    arguments = [tiny, "train.steps=1M", "train.eval_every=0"]
    with start_training(octet, *arguments) as process:
        try:
            assert "another octet is training" in octet.refuses("train", *arguments, "--resume")
        finally:
            process.send_signal(number)
        assert "add --resume" in process.communicate()[1]
    assert process.returncode == 128 + number
    (step,) = runs.steps()
    octet.run("train", *arguments, "run.dir=planned", f"run.stop_after={step}")
    assert runs.model_bytes() == runs.model_bytes("planned")


def test_a_signal_saves_even_if_nothing_reads_the_log_any_more(octet, tiny):
    """Ctrl-C ends the `tee` of a pipeline first."""
    with start_training(octet, tiny, "train.steps=1M") as process:
        process.stderr.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 128 + signal.SIGINT
    assert len(runs.steps()) == 1


def test_kills_at_any_moment_lose_nothing(octet, tiny):
    arguments = [tiny, "train.steps=1M", "train.eval_every=0", "--resume", "run.keep=1"]
    delays = random.Random(1)
    inside_saves = 0
    for _ in range(200 if FULL else 8):
        # With a save after each short step, many kills fall inside one.
        with start_training(octet, *arguments, "run.save_every=1") as process:
            time.sleep(delays.uniform(0, 0.03))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        inside_saves += any(Path("run").glob("*.partial"))
    last = max([0, *runs.steps()]) + 2
    print(f"{inside_saves} kills fell inside a save, in {last} steps")
    assert inside_saves > 0 or not FULL
    assert "warning" not in octet.run("train", *arguments, f"run.stop_after={last}").stderr
    octet.run("train", *arguments, f"run.stop_after={last}", "run.dir=whole")
    assert runs.model_bytes() == runs.model_bytes("whole")
    assert repeatable(runs.metrics()) == repeatable(runs.metrics("whole"))


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))


def test_a_failed_save_harms_no_earlier_one(octet, tiny):
    octet.run("train", tiny, "run.stop_after=3")
    arguments = ["train", tiny, "--resume", "run.keep=1"]
    log = octet.run(*arguments, status=1, preexec_fn=limit_file_size).stderr
    assert "step-00000006 was not saved: cannot write" in log
    assert [path.name for path in Path("run").glob("step-*")] == ["step-00000003"]
    assert octet.json(*arguments)["step"] == 6


def test_divergence_stops_the_run_and_is_never_saved(octet, tiny):
    arguments = ["train", tiny, "train.steps=100", "run.save_every=1", "--resume"]
    octet.run(*arguments, "run.stop_after=1")
    # One step of this overflows every weight.
    wild = ["optimizer.lr=1e30", "optimizer.weight_decay=1e30"]
    log = octet.run(*arguments, *wild, "run.save_every=3", status=1).stderr
    assert "diverged by step 12" in log
    assert "embed holds values that are not finite" in log
    assert "--resume-from 1" in log
    assert [line["step"] for line in runs.metrics() if line.get("skipped")] == list(range(3, 13))
    assert "not finite" in octet.run(*arguments, *wild, status=1).stderr
    assert runs.steps() == [1]


def test_one_bad_batch_is_skipped(octet, tiny):
    octet.run("train", tiny, "run.dir=start")
    # The text holds this byte once, and the gradient's norm overflows where it is the target.
    Path("text.txt").write_bytes(b"the map " * 25 + b"\x01" + b" of Rome" * 23)
    tensors = runs.weights("start")
    tensors["head"][1] = 1e30
    tensors["head_bias"][1] = -1e35
    runs.replace_weights(tensors, "start")
    octet.run("train", tiny, *FP32, "model.init=start", "data.val_fraction=0")
    assert sum(line.get("skipped", False) for line in runs.metrics()) == 1
    assert (runs.state()["step"], runs.state()["updates"]) == (6, 5)


def test_a_checkpoint_of_version_1_still_opens(octet, tiny, root):
    """The losses are those of the build that wrote it. Its weights repeat, so that it is small."""
    Path("run").mkdir()
    archive = root / "tests/cli/samples/checkpoint-v1.tar.gz"
    subprocess.run(["tar", "-xf", archive, "-C", "run"], check=True)
    Path("text.txt").write_text("abcabd" * 20)
    score = octet.json("eval", "run", "--data", "text.txt", "run.device=cpu")
    assert score["loss"] == pytest.approx(6.92341, abs=1e-4)
    same = ["model.dims=auto", "data.val_fraction=0", "train.batch=1", "train.length=2"]
    log = octet.run("train", tiny, "--resume", *same, "train.steps=4").stderr
    assert "the data has changed" not in log
    assert runs.metrics()[-1]["loss"] == pytest.approx(6.48961, abs=1e-4)
