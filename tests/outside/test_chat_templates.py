"""Our layouts of conversations against transformers' apply_chat_template."""

import json
import random
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support import export_samples as samples
from transformers import AutoTokenizer, PreTrainedTokenizerFast

CONTENTS = ["Hi!", "\nstarts a line", " padded \n", "", "2 + 2 = 4", "你好 🙂", "\u3000a\n\nb\x1f"]
LLAMA3_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]

# What Llama 3.1's template does without tools. Its own cannot be downloaded without a licence.
DATED = (
    "<|begin_of_text|>{% set own = messages[0].role == 'system' %}"
    "<|start_header_id|>system<|end_header_id|>\n\n"
    "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"
    "{{ messages[0].content | trim if own }}<|eot_id|>"
    "{% for turn in messages[own | int :] %}"
    "<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n{{ turn.content | trim }}<|eot_id|>"
    "{% endfor %}"
)


def conversations():
    chance = random.Random(1)
    for _ in range(200):
        roles = ["system"] * chance.randint(0, 1) + ["user", "assistant"] * chance.randint(1, 3)
        yield [{"role": role, "content": chance.choice(CONTENTS)} for role in roles]


def download(name):
    try:
        return snapshot_download(name, allow_patterns=["config.json", "tokenizer*.json"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def write_conversations():
    lines = [json.dumps({"messages": messages}) + "\n" for messages in conversations()]
    Path("chat.jsonl").write_text("".join(lines))
    return "chat.jsonl"


def assert_same_layout(octet, folder, reference):
    ours = octet.json("tokenize", write_conversations(), "--tokenizer", folder)
    theirs = [reference.apply_chat_template(c, return_dict=True) for c in conversations()]
    assert ours["ids"] == [i for encoding in theirs for i in encoding["input_ids"]]

    counted = [i for i, weight in zip(ours["ids"], ours["weights"], strict=True) if weight]
    *answers, rest = reference.decode(counted).split(reference.eos_token)
    expected = [m["content"] for c in conversations() for m in c if m["role"] == "assistant"]
    assert rest == ""
    assert [answer.strip() for answer in answers] == [answer.strip() for answer in expected]


def test_smollm2(octet):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert_same_layout(octet, folder, AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize(
    ("added", "template"),
    [
        ([], None),
        (["<|im_start|>", "<|im_end|>"], None),
        (LLAMA3_TOKENS, samples.HEADERS_TEMPLATE),
        (LLAMA3_TOKENS, DATED),
    ],
    ids=["no chat tokens", "ChatML", "Llama 3", "Llama 3.1"],
)
def test_the_saved_template_lays_out_what_was_trained_on(octet, added, template):
    base = AutoTokenizer.from_pretrained(download("openai-community/gpt2"))
    base.add_tokens(added, special_tokens=True)
    base.chat_template = template
    base.save_pretrained("base")
    Path("run.cfg").write_text(
        f"[model]\ndims = e128h1d1w64\n[data]\ntrain = {write_conversations()}\ntokenizer = base\n"
        "val_fraction = 0\n[train]\nbatch = 1\nlength = 128\nsteps = 1\n[run]\ndir = run\n"
    )
    octet.run("train", "run.cfg")
    saved = PreTrainedTokenizerFast.from_pretrained("run/step-00000001")
    assert_same_layout(octet, "base", saved)
    assert_same_layout(octet, "run/step-00000001", saved)
