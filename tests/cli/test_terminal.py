"""A terminal is shown what a model, a file or a name holds as text, and a pipe gets it exactly."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from support import runs, terminal

TRICK = "\x1b[2J\x9b\x07"
SHOWN = r"\u001b[2J\u009b\u0007"
NAME = os.fsdecode(TRICK.encode() + b"\x9b")


def screen(command, status=0):
    """What a terminal gets, which must be UTF-8 with no controls but the progress line's."""
    returncode, shown = terminal.run(command)
    text = shown.decode()
    assert returncode == status, text
    text = re.sub(r"\r([^\r\n\x1b]*)\x1b\[K", r"\1", text)
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", text.replace("\r\n", "\n")), repr(text)
    return text


@pytest.fixture
def trickster(octet, tiny):
    """A run whose model writes the trick again and again."""
    Path("text.txt").write_bytes(f"ab{TRICK}é\r\n".encode() * 200)
    octet.run("train", tiny, *runs.FP32, "train.steps=60", "optimizer.lr=0.1")
    return "run"


def test_a_models_text(octet, trickster):
    arguments = ("generate", trickster, "--prompt", f"ab{TRICK}", "--temperature=0", "--tokens=20")
    assert f"ab{SHOWN}é\r\nab{SHOWN}é\r\n" in screen(octet.command(*arguments))
    piped = subprocess.run(octet.command(*arguments), capture_output=True, check=True).stdout
    assert piped.startswith(f"é\r\nab{TRICK}é\r\n".encode())
    shown = screen(octet.command(*arguments, "--json")).splitlines()[-1]
    assert json.loads(shown)["text"].encode() == piped


def test_the_librarys_example(octet):
    Path("text.txt").write_bytes(f"ab{TRICK}".encode() * 400)
    example = octet.program.with_name("octet_example")
    assert "ab?[2J??ab" in screen([example, "text.txt", "run", "ab"])
    assert "?[2J???" in screen([example, NAME, "other", "ab"], status=2)


def test_a_key_in_a_file(octet, tiny):
    Path("rows.jsonl").write_text(json.dumps({TRICK: "some text"}) + "\n")
    assert SHOWN in screen(octet.command("train", tiny, "data.train=rows.jsonl"), status=2)
    Path("bad.cfg").write_bytes(f"{TRICK} = 1\n".encode())
    assert SHOWN in screen(octet.command("train", "bad.cfg"), status=2)


def test_a_folders_name(octet, tiny):
    Path(NAME).mkdir()
    Path("text.txt").rename(f"{NAME}/text.txt")
    settings = (tiny, f"data.train={NAME}/text.txt", f"run.dir={NAME}/run")
    for arguments in (
        ("train", *settings, "--dry-run"),
        ("train", *settings),
        ("info", f"{NAME}/run"),
        ("export", f"{NAME}/run", f"{NAME}/export"),
        ("tokenize", f"{NAME}/text.txt", "--tokenizer", "bytes", "--out", f"{NAME}/shards"),
    ):
        assert SHOWN in screen(octet.command(*arguments))
    assert SHOWN + r"\x9b" in screen(octet.command(NAME), status=2)
    assert NAME in octet.refuses(NAME)


def test_a_long_message_is_whole(octet):
    assert f'"{"é" * 1500}{SHOWN}"; see' in screen(octet.command("é" * 1500 + TRICK), status=2)


def test_what_a_launcher_relays(octet):
    launched = os.environ | {"OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_RANK": "0"}
    assert SHOWN in octet.refuses("info", NAME, env=launched)
