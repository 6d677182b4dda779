"""What the checks of exports in transformers and in llama.cpp share."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download
from support.model_files import LLAMA3_SCALING, read_json, write_json

CPU = ["run.device=cpu", "run.threads=1"]
AWKWARD = (
    "In 2024, 3.14159 owls'll cost $1000000.\n\n\n  Two  spaces\tand a tab , I'M told.\r\n"
    "café ÿ Ā 你好 🙂👩\u200d👩\u200d👧<|endoftext|>next<|im_start|>user\n<|im_end|> [PAD257] end "
)

# Changes to the random llama, which has 6 heads, 2 KV heads and an odd vocabulary.
LLAMAS = {
    "untied": {},
    "tied, llama3 RoPE": {"tie_word_embeddings": True, "rope_scaling": LLAMA3_SCALING},
    "wide heads": {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1},
}

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TOKENS = {
    "chatml": ["<|im_start|>", "<|im_end|>"],
    "llama3": ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
}
# Only llama3 comes with a template.
CHAT_ENDS = {"chatml": "<|endoftext|>", "llama3": "<|eot_id|>", "bytes": "\x04"}
HEADERS_TEMPLATE = (
    "<|begin_of_text|>{% for turn in messages %}"
    "<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n{{ turn.content }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n"
    "{% endif %}"
)
ANSWERS = {"sky?": "It is blue.", "grass?": "Green, mostly."}


def smollm2(name="SmolLM2-135M-Instruct"):
    files = ["*.json", "model.safetensors"]
    return snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=files)


def smollm2_base():
    return smollm2("SmolLM2-135M")


def learn_tokenizer(octet, special=()):
    """Writes bpe/tokenizer.json, and gives its number of tokens."""
    Path("words.txt").write_text(AWKWARD * 3, encoding="utf-8")
    Path("bpe").mkdir()
    octet.run("vocab", "words.txt", "--size=320", "--out=bpe/tokenizer.json")
    tokenizer = read_json("bpe/tokenizer.json")
    added = tokenizer["added_tokens"]
    for name in special:
        added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": name})
    write_json("bpe/tokenizer.json", tokenizer)
    return added[-1]["id"] + 1


def split_as_llama3():
    """Gives bpe/tokenizer.json the pre-tokenizer of Llama 3, and returns its contents."""
    tokenizer = read_json("bpe/tokenizer.json")
    split = {"pattern": {"Regex": LLAMA3_PATTERN}, "behavior": "Isolated", "invert": False}
    steps = [{"type": "Split"} | split, tokenizer["pre_tokenizer"] | {"use_regex": False}]
    tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    write_json("bpe/tokenizer.json", tokenizer)
    return tokenizer


def octet_ids(octet, tokenizer):
    Path("awkward.txt").write_bytes(AWKWARD.encode())
    return octet.json("tokenize", "awkward.txt", "--tokenizer", tokenizer)["ids"]


def tune_for_chat(octet, config, layout):
    """Trains run/, a llama, until it knows the ANSWERS."""
    learn_tokenizer(octet, CHAT_TOKENS.get(layout, []))
    if layout == "llama3":
        split_as_llama3()
        Path("bpe/chat_template.jinja").write_text(HEADERS_TEMPLATE)
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in ANSWERS.items()
    ]
    Path("chat.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats * 20))
    model = ["model.dims=auto", "model.arch=llama", "model.width=128", "model.layers=1"]
    data = ["data.train=chat.jsonl", "data.val_fraction=0"]
    data += [] if layout == "bytes" else ["data.tokenizer=bpe"]
    octet.run("train", config, *model, *data, "train.length=96", "train.steps=120")
