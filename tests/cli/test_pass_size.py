"""train.micro_batch and train.recompute, as they are chosen from an emulated card."""

import os
from pathlib import Path

import pytest
from support import runs

H100 = 81_000  # megabytes
RTX_4090 = 24_200
SHORT_RUN = ["run.device=cuda", "model.dims=e128h1d1w8", "train.length=8", "train.steps=2"]
SHORT_RUN += ["data.val_fraction=0"]


def card(megabytes):
    return os.environ | {"OCTET_EMULATOR_MEGABYTES": str(megabytes)}


def plan(program, megabytes, *arguments):
    return program.json("train", *arguments, "--dry-run", env=card(megabytes))


def pass_of(result):
    settings = result["settings"]
    return int(settings["train.micro_batch"]), settings["train.recompute"] == "true"


def choices(done):
    return [line for line in done.stderr.splitlines() if "for a card of" in line]


@pytest.fixture
def speed(root):
    return root / "cfg" / "speed-1.5b.cfg"


def test_a_large_card_takes_the_largest_equal_passes_that_fit(emulated, root):
    config = root / "cfg" / "speed-qwen-1.5b.cfg"
    result = plan(emulated, H100, config)
    sequences, recomputes = pass_of(result)
    assert result["parameters"] == pytest.approx(1.5437e9, rel=1e-4)
    assert not recomputes
    assert sequences >= 16
    assert 512 % sequences == 0
    larger = plan(emulated, H100, config, f"train.micro_batch={2 * sequences}", "train.recompute=0")
    room = (1 - 1 / 16 - 1 / 32) * H100 * 2**20
    assert result["memory_bytes"] <= room < larger["memory_bytes"]


def test_a_prime_batch_gets_nearly_equal_passes(emulated, speed):
    sequences, _ = pass_of(plan(emulated, H100, speed, "train.batch=29"))
    assert sequences == 15


def test_recomputation_is_preferred_only_to_a_pass_of_one_sequence(emulated, speed):
    def needs(sequences, recompute=False):
        settings = (f"train.micro_batch={sequences}", f"train.recompute={recompute}")
        return plan(emulated, H100, speed, *settings)["memory_bytes"] / 2**20

    one, three = (int(needs(sequences) / (1 - 1 / 16 - 1 / 32)) + 200 for sequences in (1, 3))
    assert pass_of(plan(emulated, one, speed, "train.recompute=false")) == (1, False)
    sequences, recomputes = pass_of(plan(emulated, one, speed))
    assert recomputes
    assert needs(sequences, True) <= (1 - 1 / 16 - 1 / 32) * one < needs(sequences + 1, True)
    assert pass_of(plan(emulated, three, speed)) == (3, False)


@pytest.mark.parametrize(
    ("megabytes", "setting", "expected"),
    [
        (H100, "train.micro_batch=5", (5, False)),
        (RTX_4090, "train.micro_batch=5", (5, True)),
        (RTX_4090, "train.micro_batch=0", (0, True)),
        (H100, "train.recompute=true", (24, True)),
    ],
)
def test_what_is_set_stays(emulated, speed, megabytes, setting, expected):
    assert pass_of(plan(emulated, megabytes, speed, setting)) == expected


@pytest.mark.parametrize(("ffn", "tokens"), [(128, 65536), (2**16, 8192)])
def test_a_pass_is_bounded_however_large_the_card(emulated, ffn, tokens):
    """Gate and up of 16,384 tokens would be 2^31 values."""
    Path("wide.cfg").write_text(f"[model]\narch=llama\nwidth=64\nlayers=1\nffn={ffn}\n")
    result = plan(emulated, 10**6, "wide.cfg", "train.batch=64", "train.length=8192")
    assert pass_of(result) == (tokens // 8192, False)


def test_a_card_that_is_too_small_is_named(emulated, speed):
    (line,) = choices(emulated.run("train", speed, "--dry-run", env=card(8000)))
    assert line.endswith("=1 train.recompute=true for a card of 8.4 GB, which is too small")


def test_a_cpu_takes_one_pass(emulated, speed):
    assert pass_of(plan(emulated, H100, speed, "run.device=cpu")) == (0, False)


def test_a_run_keeps_its_pass_while_it_fits(emulated, tiny):
    """The least card leaves a chosen pass no room, and has a few MB free."""
    least, train = card(272), ("train", tiny, *SHORT_RUN)
    (line,) = choices(emulated.run(*train, "run.stop_after=1", env=least))
    assert "train.micro_batch=1 train.recompute=true" in line
    assert "\nmicro_batch = 1\nrecompute = true\n" in Path("run/config.cfg").read_text()
    resumed = emulated.run(*train, "--resume", env=card(H100))
    assert not choices(resumed)
    assert "changed" not in resumed.stderr
    emulated.run(*train, "run.dir=whole", env=least)
    for name, weights in runs.weights("whole").items():
        assert (runs.weights("run")[name] == weights).all()


def test_a_run_of_one_pass_moves_to_any_card(emulated, tiny):
    """It records what a run of 0.2.1 did."""
    train = ("train", tiny, *SHORT_RUN, "train.batch=512", "run.threads=1")
    emulated.run(*train, "run.device=cpu", "run.stop_after=1")
    assert pass_of(plan(emulated, H100, *train[1:], "--resume")) == (0, False)
    moved = emulated.run(*train, "--resume", "--dry-run", env=card(272))
    assert "changed train.micro_batch from 0 to 1" in moved.stderr
    assert "training needs" not in moved.stderr


@pytest.mark.usefixtures("tiny")
def test_a_run_without_a_config_is_told_what_suits_a_smaller_card(emulated):
    train = ("train", "--data", "text.txt", *SHORT_RUN, "train.batch=512", "run.threads=1")
    emulated.run(*train, "run.device=cpu", "run.stop_after=1")
    assert "with train.micro_batch=" in emulated.refuses(*train, "--resume", env=card(272))
    freed = ("--resume", "train.micro_batch=auto", "train.recompute=auto")
    result = plan(emulated, 272, *train[1:], *freed)
    assert (result["step"], pass_of(result)) == (1, (1, True))


def test_bench_chooses_too(emulated, tiny):
    result = emulated.json("bench", tiny, *SHORT_RUN, "train.batch=2", "--steps", 1, env=card(272))
    assert (result["micro_batch"], result["recompute"]) == (1, True)
    assert 0 < result["fraction_of_peak"] < 1
