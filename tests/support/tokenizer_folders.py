"""Small tokenizer folders, made without octet."""

import json
from pathlib import Path

from support.model_files import read_json, write_json, write_random_llama

SAMPLES = Path(__file__).resolve().parent.parent / "data/samples"
IDS = {"<|endoftext|>": 279, "<s>": 280, "<turn>": 281, "<stop>": 282, "<halt>": 283}
END, START, TURN = IDS["<|endoftext|>"], IDS["<s>"], IDS["<turn>"]
VOCAB = 288  # of a model, with room for four more tokens


def template(*pieces):
    """A post-processor that gives these tokens, and the text for "$"."""
    single = [
        {"Sequence": {"id": "A", "type_id": 0}}
        if piece == "$"
        else {"SpecialToken": {"id": piece, "type_id": 0}}
        for piece in pieces
    ]
    special = {p: {"id": p, "ids": [IDS[p]], "tokens": [p]} for p in pieces if p != "$"}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


STARTS = template("<s>", "$")
OFFSETS = {"trim_offsets": False, "add_prefix_space": False}
ROBERTA = {"type": "RobertaProcessing", "cls": ["<s>", START], "sep": ["<|endoftext|>", END]}
ROBERTA |= OFFSETS


def write_tokenizer(folder, processor=None, files=None, **config):
    """`files` are further JSON files, by name."""
    tokenizer = read_json(SAMPLES / "tokenizer.json")
    (first,) = tokenizer["added_tokens"]
    tokenizer["added_tokens"] = [first | {"id": id, "content": name} for name, id in IDS.items()]
    tokenizer["model"]["vocab"] |= IDS
    Path(folder).mkdir(exist_ok=True)
    write_json(f"{folder}/tokenizer.json", tokenizer | {"post_processor": processor})
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"} | config
    for name, contents in {"tokenizer_config.json": config, **(files or {})}.items():
        write_json(f"{folder}/{name}", contents)


def write_model(folder, processor=None, files=None, **config):
    write_random_llama(folder, vocab_size=VOCAB)
    write_tokenizer(folder, processor, files, **config)


def write_rows(path, texts):
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def ids_of(octet, tokenizer, *texts):
    rows = write_rows("rows.jsonl", texts)
    return octet.json("tokenize", rows, "--tokenizer", tokenizer)["ids"]
