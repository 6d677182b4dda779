"""Event files, read by TensorBoard itself."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.runs import metrics
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray

SETTINGS = ["train.eval_every=2", "run.save_every=2", "run.sample_tokens=200"]


def reader():
    return EventAccumulator("run", size_guidance={"tensors": 0})


def values(events, tag):
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]


def check(events):
    """The reader has just what metrics.jsonl and samples.jsonl have."""
    events.Reload()
    assert set(events.PluginTagToContent("text")) == {"sample"}
    scalars = set(events.PluginTagToContent("scalars"))
    assert scalars == {"loss", "val_loss", "lr", "grad_norm", "tokens_per_s"}
    for tag in scalars:
        logged = [(line["step"], line[tag]) for line in metrics() if tag in line]
        np.testing.assert_allclose(values(events, tag), logged, rtol=2**-23)  # stored as fp32
    samples = map(json.loads, Path("run/samples.jsonl").read_bytes().splitlines())
    assert values(events, "sample") == [
        (s["step"], ("    " + s["text"].replace("\n", "\n    ").replace("\r", "\r    ")).encode())
        for s in samples
    ]


def stored_steps():
    """Of the losses, as a reader that drops nothing finds them."""
    return [
        event.step
        for path in sorted(Path("run").glob("events.out.tfevents.*"))
        for event in EventFileLoader(str(path)).Load()
        if any(value.tag == "loss" for value in event.summary.value)
    ]


def test_scalars_and_samples_follow_a_run_that_resumes_and_goes_back(octet, tiny):
    octet.run("train", tiny, *SETTINGS, "run.stop_after=3")
    watching = reader()
    check(watching)
    for arguments, last in [
        (["--resume"], 6),
        (["--resume-from", 3, "optimizer.lr=0.02", "run.stop_after=4"], 4),
        (["--resume", "train.steps=130", "train.eval_every=0", "run.save_every=0"], 130),
    ]:
        octet.run("train", tiny, *SETTINGS, *arguments)
        check(watching)
        check(reader())
        assert stored_steps() == list(range(1, last + 1))


@pytest.mark.parametrize("tail", [3, 20, "zeros"])
def test_a_record_that_a_kill_tore_is_removed(octet, tiny, tail):
    octet.run("train", tiny, *SETTINGS, "run.stop_after=4")
    (path,) = Path("run").glob("events.out.tfevents.*")
    whole = path.read_bytes()
    path.write_bytes(whole + (bytes(100) if tail == "zeros" else whole[:tail]))
    octet.run("train", tiny, *SETTINGS, "--resume")
    assert path.read_bytes() == whole
    check(reader())


def test_another_programs_events_are_left_alone(octet, tiny):
    Path("run").mkdir()
    theirs = Path("run/events.out.tfevents.1700000000.host.1.0")
    theirs.write_bytes(b"theirs")
    octet.run("train", tiny)
    assert theirs.read_bytes() == b"theirs"


def test_a_sample_is_not_taken_for_markdown(octet, tiny):
    octet.run("train", tiny, "run.sample_tokens=1", "run.sample_prompt='# *a* <b>'")
    events = reader().Reload()
    ((_, text),) = values(events, "sample")
    assert markdown_to_safe_html(text).startswith("<pre><code># *a* &lt;b&gt;")
