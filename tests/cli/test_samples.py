"""Sample text during training."""

import json
import struct
from pathlib import Path

import pytest
from support.runs import FP32, LLAMA, metrics, model_bytes

SAMPLING = ["train.eval_every=2", "run.sample_tokens=8", "run.sample_prompt=a café"]


def samples(run="run"):
    return [json.loads(line) for line in Path(run, "samples.jsonl").read_bytes().splitlines()]


MODELS = {
    "tscale": ["train.channel_drop=0.1", *FP32],
    "llama": [*LLAMA, *FP32],
    "elman": ["model.dims=auto", "model.arch=elman", "model.width=64", "precision.matmul=fp32"],
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_samples_are_what_generate_writes_and_change_no_weight(octet, tiny, model):
    """The text fits in train.length, beyond which a sample forgets its start."""
    octet.run("train", tiny, *model, "train.eval_every=2", "run.dir=plain")
    octet.run("train", tiny, *model, *SAMPLING)
    assert model_bytes() == model_bytes("plain")
    assert not Path("plain/samples.jsonl").exists()
    assert [sample["step"] for sample in samples()] == [2, 4, 6]
    written = octet.json("generate", "run", "--prompt", "a café", "--tokens", 8, "run.threads=1")
    assert samples()[-1]["text"] == "a café" + written["text"]


def test_resuming_leaves_one_sample_a_step(octet, tiny):
    settings = [*SAMPLING, "run.sample_tokens=40", "run.save_every=2", "data.val_fraction=0"]
    octet.run("train", tiny, *settings)
    whole = samples()
    assert "val_loss" not in metrics()[-1]
    assert [sample["step"] for sample in whole] == [2, 4, 6]
    octet.run("train", tiny, *settings, "--resume-from", 2, "run.stop_after=3")
    assert samples() == whole[:1]
    octet.run("train", tiny, *settings, "--resume")
    assert samples() == whole
    assert model_bytes() == Path("run/set-aside/step-00000006/model.safetensors").read_bytes()


def test_a_terminal_is_shown_no_control_characters(octet, tiny):
    done = octet.run("train", tiny, *SAMPLING, "run.sample_prompt=a\x1b[2J\x9bb")
    assert r"  | a\u001b[2J\u009bb" in done.stderr
    assert samples()[0]["text"].startswith("a\x1b[2J\x9bb")


def test_samples_need_a_tokenizer(octet, tiny):
    Path("ids.bin").write_bytes(struct.pack("<2000H", *[1, 2, 3, 4] * 500))
    data = ["data.train=ids.bin", "data.vocab_size=8"]
    assert "needs a tokenizer" in octet.refuses("train", tiny, *data, *SAMPLING)


def test_events_can_be_turned_off(octet, tiny):
    octet.run("train", tiny, "run.dir=with")
    octet.run("train", tiny, "run.tensorboard=false")
    assert [path.parent.name for path in Path().glob("*/events.out.tfevents.*")] == ["with"]


def test_samples_on_an_emulated_gpu_change_no_weight(octet, tiny):
    program = octet.program.with_name("octet-emulated")
    if not program.exists():
        pytest.skip("the build has no CUDA toolkit")
    emulated = type(octet)(program)
    small = ["run.device=cuda", "model.dims=e128h1d1w8", "train.batch=1", "train.steps=4"]
    small += ["train.eval_every=3", "data.val_fraction=0"]
    emulated.run("train", tiny, *small, "run.dir=plain")
    emulated.run("train", tiny, *small, "run.sample_tokens=2")
    assert model_bytes() == model_bytes("plain")
    assert [sample["step"] for sample in samples()] == [3, 4]
