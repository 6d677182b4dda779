"""Conversations, and prompts with completions: their layout, and which tokens count."""

import itertools
import json
from pathlib import Path

import pytest

CHATML = ["<|im_start|>", "<|im_end|>"]
LLAMA3 = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
USER = {"role": "user", "content": " Hi "}
ANSWER = {"role": "assistant", "content": "Yo\n"}
SYSTEM = {"role": "system", "content": "Be brief"}


def write_lines(*lines):
    Path("chat.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return "chat.jsonl"


@pytest.fixture
def tokenizer(root):
    """Makes a tokenizer without merges, and gives the text of each of its ids."""

    def make(added, **config):
        tokenizer = json.loads((root / "tests/data/samples/tokenizer.json").read_text())
        model = tokenizer["model"]
        model.update(merges=[], vocab={key: i for key, i in model["vocab"].items() if i < 256})
        names = ["<|endoftext|>", *added]
        tokenizer["added_tokens"] = [{"id": 256 + i, "content": n} for i, n in enumerate(names)]
        Path("tokenizer.json").write_text(json.dumps(tokenizer))
        Path("tokenizer_config.json").write_text(json.dumps(config))
        return [*map(chr, range(256)), *names]

    return make


def laid_out(octet, texts, *lines):
    """The text of the examples, with what counts in the loss between brackets."""
    result = octet.json("tokenize", write_lines(*lines), "--tokenizer=.")
    pairs = zip(result["ids"], result["weights"], strict=True)
    runs = itertools.groupby(pairs, key=lambda pair: pair[1])
    return "".join(
        ("[{}]" if weight else "{}").format("".join(texts[i] for i, _ in run))
        for weight, run in runs
    )


def test_chatml(octet, tokenizer):
    texts = tokenizer(CHATML)
    exchange = "<|im_start|>user\n Hi <|im_end|>\n<|im_start|>assistant\n[Yo\n<|im_end|>]\n"
    assert laid_out(octet, texts, {"messages": [USER, ANSWER] * 2}) == exchange * 2
    line = {"prompt": [USER, ANSWER, USER], "completion": [ANSWER]}
    assert laid_out(octet, texts, line) == exchange.replace("[", "").replace("]", "") + exchange


def test_a_templates_system_turn_is_only_a_default(octet, tokenizer):
    template = "{{ '<|im_start|>system\\nYou help.<|im_end|>\\n' }}"
    texts = tokenizer(CHATML, chat_template=template)
    for messages, system in [([USER], "You help."), ([SYSTEM, USER], "Be brief")]:
        expected = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n Hi <|im_end|>\n"
        assert laid_out(octet, texts, {"messages": messages}) == expected


def test_llama3(octet, tokenizer):
    assert laid_out(octet, tokenizer(LLAMA3), {"messages": [USER, ANSWER]}) == (
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n[Yo<|eot_id|>]"
    )


def test_without_chat_tokens_a_turn_ends_at_the_end_of_text(octet, tokenizer):
    assert laid_out(octet, tokenizer([]), {"messages": [USER, ANSWER]}) == (
        "<|im_start|>user\n Hi <|endoftext|>\n<|im_start|>assistant\n[Yo\n<|endoftext|>]\n"
    )


def test_prompts_and_completions(octet, tokenizer):
    lines = [{"prompt": "2+2=", "completion": "4"}, {"prompt": "", "completion": "no"}]
    assert laid_out(octet, tokenizer([]), *lines) == "2+2=[4<|endoftext|>]n[o<|endoftext|>]"
    texts = tokenizer(["<s>", "</s>"], bos_token="<s>", eos_token="</s>", add_bos_token=True)
    assert laid_out(octet, texts, *lines) == "<s>2+2=[4</s>]<s>[no</s>]"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ({"messages": [USER, {"role": "gpt", "content": "x"}]}, 'message 2 has the role "gpt"'),
        ({"messages": [{"role": "user"}]}, 'message 1 needs a "role" and a "content"'),
        ({"messages": [{**ANSWER, "tool_calls": [{}]}]}, "message 1 has tool_calls"),
        ({"text": "a document"}, "the data began with examples"),
    ],
)
def test_a_bad_example_is_named(octet, line, words):
    path = write_lines({"messages": [USER, ANSWER]}, line)
    assert f"chat.jsonl:2: {words}" in octet.refuses(
        "tokenize", path, "--tokenizer=bytes", "--json"
    )


def test_other_templates_and_shards_are_refused(octet, tokenizer):
    path = write_lines({"messages": [USER, ANSWER]})
    tokenizer([], chat_template="[INST]")
    assert "neither plain ChatML" in octet.refuses("tokenize", path, "--tokenizer=.", "--json")
    assert "fine-tuning" in octet.refuses("tokenize", path, "--tokenizer=bytes", "--out=shards")


def test_a_model_learns_to_answer_and_to_stop(octet, tokenizer):
    tokenizer(CHATML)
    answers = {"sky": "blue", "grass": "green"}
    turns = [[{**USER, "content": q}, {**ANSWER, "content": a}] for q, a in answers.items()]
    path = write_lines(*({"messages": messages} for messages in turns))
    Path("run.cfg").write_text(
        "[model]\ndims = e128h1d4w64\n[data]\ntrain = chat.jsonl\ntokenizer = .\n"
        "[train]\nbatch = 1\nlength = 64\nsteps = 150\n[run]\ndir = run\nthreads = 1\n"
    )
    octet.run("train", "run.cfg")
    assert octet.json("eval", "run", "--data", path)["tokens"] == len("blue.green.")
    config = json.loads(Path("run/step-00000150/tokenizer_config.json").read_text())
    assert config["eos_token"] == "<|im_end|>"
    assert "<|im_start|>" in config["chat_template"]
    for question, answer in answers.items():
        result = octet.json("generate", "run", "--chat", "--prompt", question, "--temperature=0")
        assert result["text"] == answer
