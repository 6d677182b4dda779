"""The chat templates that TRL ships, against transformers' apply_chat_template."""

import collections
import importlib.util
import json
import re
import subprocess
from pathlib import Path

import jinja2
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
FAMILIES = ["llama3", "llama3_1", "llama3_2", "qwen2_5", "qwen3", "gemma3", "mistral", "smollm2"]
SPECIAL = re.compile(r"<[|｜][^ <>'\"{}]+?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]+\]")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


CITY = {"type": "string", "description": 'A "city", such as Zürich', "enum": ["Oslo", "Zürich"]}
DAYS = {"type": "integer", "description": "How many", "default": 3}
PARAMETERS = {"type": "object", "properties": {"city": CITY, "days": DAYS}, "required": ["city"]}
FUNCTION = {"name": "forecast", "description": "The <b>weather</b>", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": "Zürich", "days": 2, "margin": 2.0, "flags": [True, None, "it's"]}
CALL = {"name": "forecast", "arguments": ARGUMENTS}
SYSTEM = [say("system", "Asked: be brief.\nBe kind. ")]
ONE = [say("user", " Asked: 你好 🙂\n"), say("assistant", "Answer one")]
TWO = [*ONE, say("user", "Asked again"), say("assistant", "  Answer\n\ntwo\n")]
CALLING = [
    ONE[0],
    say("assistant", "", tool_calls=[{"type": "function", "id": "call12345", "function": CALL}]),
    say("tool", "Asked for: rain", name="forecast", tool_call_id="call12345"),
    ONE[1],
]
CHATS = [
    {"messages": system + turns, **tools}
    for system in ([], SYSTEM)
    for tools in ({}, {"tools": TOOLS})
    for turns in (ONE, TWO)
]
RICH_CHATS = [
    {"messages": SYSTEM + CALLING, "tools": TOOLS},
    {"messages": [ONE[0], {**ONE[1], "reasoning_content": "Let me think"}]},
]


def save_tokenizer(template):
    """Bytes, and whatever in the template looks like a special token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", "</s>", *SPECIAL.findall(template)}))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained("tokenizer")
    return tokenizer


def check_mask(tokenizer, chat, ours):
    if "endgeneration" in tokenizer.chat_template and "tools" not in chat:
        theirs = tokenizer.apply_chat_template(
            chat["messages"], return_dict=True, return_assistant_tokens_mask=True
        )
        assert ours["weights"] == theirs["assistant_masks"]
        return
    learnt = [i for i, weight in zip(ours["ids"], ours["weights"], strict=True) if weight]
    text = tokenizer.decode(learnt)
    if tokenizer.decode(ours["ids"]).count("Answer") > 0:
        assert text.count("Answer") == json.dumps(chat).count("Answer")
    assert "Let me think" in text or "reasoning_content" not in json.dumps(chat)
    assert "Zürich" in text or chat["messages"][-2]["role"] != "tool"
    assert "Asked: " not in text
    assert "Asked again" not in text


def verdict(octet, tokenizer, chat):
    Path("chat.jsonl").write_text(json.dumps(chat) + "\n")
    command = [octet.program, "tokenize", "chat.jsonl", "--tokenizer=tokenizer", "--json"]
    done = subprocess.run([*command, "--threads=1"], capture_output=True, text=True, check=False)
    assert done.returncode in (0, 2), done.stderr
    try:
        theirs = tokenizer.apply_chat_template(chat["messages"], chat.get("tools"), tokenize=False)
    except (jinja2.TemplateError, TypeError):
        return "refused by both" if done.returncode == 2 else "different"
    if done.returncode == 2:
        return "left out" if "leaves out" in done.stderr else "refused"
    ours = json.loads(done.stdout)
    if ours["ids"] != tokenizer.encode(theirs, add_special_tokens=False):
        return "different"
    check_mask(tokenizer, chat, ours)
    return "equal"


@pytest.mark.quick
def test_published_templates_render_as_in_transformers(octet):
    templates = {path.read_text(): path.stem for path in sorted(FOLDER.glob("*.jinja"))[::-1]}
    assert len(templates) >= 40
    assert set(FAMILIES) <= set(templates.values())
    plain, rich = collections.defaultdict(list), collections.defaultdict(list)
    for template, name in templates.items():
        tokenizer = save_tokenizer(template)
        for verdicts, chats in [(plain, CHATS), (rich, RICH_CHATS)]:
            for chat in chats:
                verdicts[verdict(octet, tokenizer, chat)].append(name)
    for verdicts in (plain, rich):
        print(len(templates), "templates:", {key: len(names) for key, names in verdicts.items()})
        assert verdicts["different"] == []
    assert not set(FAMILIES) & {*plain["refused"], *plain["left out"], *rich["refused"]}
    rendered = len(templates) * len(CHATS) - len(plain["refused by both"])
    assert len(plain["equal"]) >= 0.95 * rendered
    assert len(rich["equal"]) >= 0.95 * (len(rich["equal"]) + len(rich["refused"]))
