"""What all commands share: help, flags and exit statuses."""

import re
from pathlib import Path

import pytest


def test_every_command_has_help(octet):
    commands = re.findall(r"^  (\w+) ", octet.run("--help").stdout, re.MULTILINE)
    assert {"train", "eval", "generate", "bench"} <= set(commands)
    for command in commands:
        text = octet.run(command, "--nonsense", "--help").stdout
        assert text.startswith(f"usage: octet {command}")
        assert "--json" in text
        assert text == octet.run("help", command).stdout


@pytest.mark.parametrize(
    "arguments", [["m", "-h"], ["--token", "--help"], ["-xy", "--seed=x", "-h", "--seed"]]
)
def test_help_is_given_whatever_else_is_wrong(octet, arguments):
    assert octet.run("generate", *arguments).stdout.startswith("usage: octet generate")


def test_flags_may_follow_operands_even_under_posix_rules(octet, monkeypatch):
    monkeypatch.setenv("POSIXLY_CORRECT", "1")
    assert "--tokens needs a value" in octet.refuses("generate", "m", "--tokens")


def test_version(octet):
    assert re.fullmatch(r"octet \d+\.\d+\.\d+\n", octet.run("--version").stdout)


def test_the_list_of_settings_is_a_config(octet, tiny):
    Path("all.cfg").write_text(octet.run("help", "settings").stdout)
    Path("none.cfg").write_text("")
    arguments = ["--dry-run", "data.train=text.txt", "run.dir=x"]
    assert octet.json("train", "all.cfg", *arguments) == octet.json("train", "none.cfg", *arguments)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "name a command"),
        (["trian"], 'did you mean "train"?'),
        (["train"], "train needs CONFIG"),
        (["train", "a", "b"], 'unexpected argument "b"'),
        (["train", "a", "--dryrun"], "did you mean --dry-run?"),
        (["train", "a", "--train.steps=5"], "a setting has no dashes"),
        (["train", "a", "--resume=yes"], "--resume takes no value"),
        (["train", "a", "--json=1"], "--json takes no value"),
        (["train", "a", "--dry"], "unknown option --dry;"),
        (["train", "a", "--resum=yes"], "did you mean --resume?"),
        (["train", "a", "--hel"], "did you mean --help?"),
        (["train", "a", "-resume"], "unknown option -resume; did you mean --resume?"),
        (["train", "a", "-xh"], "unknown option -xh"),
        (["train", "a", "--=1"], "unknown option --=1"),
        (["train", "a", "--", "--help"], 'unexpected argument "--help"'),
        (["train", "a", "--", "train.steps=5"], 'unexpected argument "train.steps=5"'),
        (["train", "a", "-"], 'unexpected argument "-"'),
        (["generate", "m", "--token", "5"], "did you mean --tokens?"),
        (["generate", "m", "--token"], "did you mean --tokens?"),
        (["generate", "m", "--top=1"], "unknown option --top=1"),
        (["generate", "m", "--prompt", "--", "--seed=x", "--nonsense"], '--seed: "x" is not'),
        (["eval", "m"], "eval needs --data FILE"),
        (["generate", "m", "--tokens"], "--tokens needs a value"),
        (["generate", "m", "--top-p=2"], "--top-p: 2 is not from 0 to 1"),
        (["generate", "m", "--seed", "1", "--seed", "2"], "--seed is given twice"),
        (["generate", "m", "--cache", "int3"], "is not one of"),
        (["generate", "m", "--prompt", "--help"], "m does not exist"),
        (["generate", "."], "holds no checkpoint"),
        (["bench", "steps=5"], "did you mean train.steps?"),
    ],
)
def test_bad_usage(octet, arguments, complaint):
    assert complaint in octet.refuses(*arguments)
