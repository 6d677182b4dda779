"""The notices that end a process: a closed terminal, a limit on its time, a scheduler's warning."""

import resource
import signal
import subprocess

import pytest
from support import runs, terminal

ENDLESS = ("train.steps=1000M", "train.eval_every=0")
NOTICES = ("SIGHUP", "SIGXCPU", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGPWR")


def start(octet, tiny, number, disposition):
    """Returns once the run has taken a step."""
    process = subprocess.Popen(
        octet.command("train", tiny, *ENDLESS),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, disposition),
    )
    assert any(line.startswith("step ") for line in process.stderr)
    return process


@pytest.mark.parametrize("name", NOTICES)
def test_a_notice_saves(octet, tiny, name):
    number = getattr(signal, name)
    with start(octet, tiny, number, signal.SIG_DFL) as process:
        process.send_signal(number)
        assert "add --resume" in process.communicate()[1]
    assert process.returncode == 128 + number
    assert len(runs.steps()) == 1


def test_a_closed_terminal_saves(octet, tiny):
    process, screen = terminal.start(octet.command("train", tiny, *ENDLESS))
    with process, screen:
        shown = b""
        while b"\rstep " not in shown:
            shown += screen.read(4096)
    assert process.returncode == 128 + signal.SIGHUP
    (step,) = runs.steps()
    octet.run("train", tiny, *ENDLESS, "run.dir=planned", f"run.stop_after={step}")
    assert runs.model_bytes() == runs.model_bytes("planned")


def test_nohup_is_respected(octet, tiny):
    """Of two signals that are caught, the first gives the exit status."""
    with start(octet, tiny, signal.SIGHUP, signal.SIG_IGN) as process:
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert process.returncode == 128 + signal.SIGTERM


def test_ulimit_t_saves_although_it_gives_no_notice(octet, tiny):
    def limit():
        resource.setrlimit(resource.RLIMIT_CPU, (2, 2))

    octet.run("train", tiny, *ENDLESS, status=128 + signal.SIGXCPU, preexec_fn=limit)
    assert len(runs.steps()) == 1
