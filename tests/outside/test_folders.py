"""Hugging Face folders, in octet and in transformers."""

from pathlib import Path

import pytest
import torch
from safetensors.numpy import save_file
from support import runs
from support.export_samples import CPU
from support.model_files import LLAMA3_SCALING, read_json, write_json, write_random_llama
from support.tokenizer_folders import (
    OFFSETS,
    ROBERTA,
    STARTS,
    VOCAB,
    ids_of,
    template,
    write_model,
    write_rows,
    write_tokenizer,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.quick
torch.set_num_threads(1)

TEXT = "The tide <a> <b> <c>! <d>ÿ <turn> came<|endoftext|> in, <s> at 7.\n" * 2
SCALING = {key: value for key, value in LLAMA3_SCALING.items() if not key.startswith("original")}


def token(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False} | flags


def older(special=None, added=None):
    return {"special_tokens_map.json": special or {}, "added_tokens.json": added or {}}


TOKENIZERS = {
    "start": {"processor": STARTS, "bos_token": "<s>"},
    "start switched off": {"processor": STARTS, "bos_token": "<s>", "add_bos_token": False},
    "start switched on": {"bos_token": "<s>", "add_bos_token": True, "add_eos_token": True},
    "another start": {"processor": STARTS, "bos_token": "<turn>"},
    "roberta": {"processor": ROBERTA},
    "sequence": {
        "processor": {"type": "Sequence", "processors": [{"type": "ByteLevel"} | OFFSETS, STARTS]}
    },
    "several": {"processor": template("<s>", "<turn>", "$", "<stop>")},
    "named": {"image_token": "<a>", "pad_token": "<b>", "unk_token": "<c>", "eos_token": "<d>"},
    "ordinary token": {"pad_token": "!", "sep_token": "Ċ"},
    "extra": {"additional_special_tokens": ["<b>", "<a>"], "pad_token": "<c>"},
    "extra of version 5": {"extra_special_tokens": ["<b>"], "additional_special_tokens": ["<a>"]},
    "extra with names": {"extra_special_tokens": {"image_token": "<b>"}, "mask_token": "<a>"},
    "typed": {"pad_token": token("<a>", lstrip=True, __type="AddedToken")},
    "listed": {"added_tokens_decoder": {"1000": token("<a>"), "999": token("<b>", rstrip=True)}},
    "listed otherwise": {"added_tokens_decoder": {"281": token("<turn>", lstrip=True)}},
    "older files": {"files": older({"pad_token": token("<a>")}, {"<c>": 285, "<b>": 284})},
    "older extra": {"files": older({"additional_special_tokens": ["<b>"], "eos_token": "<turn>"})},
    "older extra of both": {
        "files": older({"additional_special_tokens": ["<b>"]}),
        "additional_special_tokens": ["<a>"],
    },
    "older files overruled": {
        "files": older({"pad_token": "<a>"}, {"<b>": 284}),
        "added_tokens_decoder": {},
    },
    "split": {"split_special_tokens": True, "files": older(added={"<a>": 284})},
}


def our_loss(octet, model):
    rows = write_rows("text.jsonl", [TEXT])
    return octet.json("eval", model, "--data", rows, *runs.FP32, *CPU)["loss"]


def their_loss(folder):
    ids = AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item()


def assert_same_loss(octet, folder):
    """In both programs, and for octet's export of it."""
    expected = pytest.approx(their_loss(folder), abs=2e-5)
    assert our_loss(octet, folder) == expected
    octet.run("export", folder, "out")
    assert our_loss(octet, "out") == expected
    assert their_loss("out") == expected


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_text_has_the_same_ids_and_loss(octet, name):
    write_model("m", **TOKENIZERS[name])
    theirs = AutoTokenizer.from_pretrained("m")
    ids = theirs(TEXT).input_ids
    assert ids_of(octet, "m", TEXT) == ids
    end = [theirs.eos_token_id] * (ids[-1] != theirs.eos_token_id)
    assert ids_of(octet, "m", TEXT, TEXT) == ids + end + ids
    assert_same_loss(octet, "m")
    exported = AutoTokenizer.from_pretrained("out")
    assert exported.special_tokens_map.items() >= theirs.special_tokens_map.items()
    theirs.save_pretrained("saved")
    assert ids_of(octet, "saved", TEXT) == AutoTokenizer.from_pretrained("saved")(TEXT).input_ids


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_parameters": {"rope_theta": 50.0}, "rope_scaling": LLAMA3_SCALING},
        {"rope_parameters": LLAMA3_SCALING, "rope_scaling": {"rope_type": "default"}},
        {"rope_parameters": LLAMA3_SCALING, "rope_scaling": {}},
        {"rope_scaling": LLAMA3_SCALING, "original_max_position_embeddings": 16},
        {"rope_scaling": SCALING},
    ],
)
def test_rope_keys_in_two_places(octet, keys):
    write_random_llama("m", vocab_size=VOCAB, **keys)
    write_tokenizer("m")
    assert_same_loss(octet, "m")


def test_an_output_layer_that_the_config_calls_tied(octet):
    tensors = write_random_llama("m", vocab_size=VOCAB)
    write_tokenizer("m")
    write_json("m/config.json", read_json("m/config.json") | {"tie_word_embeddings": True})
    Path("m/model.safetensors").unlink()
    files = {name: f"{int(name.startswith('lm_head'))}.safetensors" for name in tensors}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        save_file(part, f"m/{file}", metadata={"format": "pt"})
    write_json("m/model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    assert_same_loss(octet, "m")


def test_named_templates_and_generation_defaults_come_back(octet):
    write_model("m")
    tokenizer, model = AutoTokenizer.from_pretrained("m"), AutoModelForCausalLM.from_pretrained("m")
    tokenizer.chat_template = {"default": "usual", "tool_use": "tools", "rag": "documents"}
    model.generation_config.update(do_sample=True, top_p=0.5, eos_token_id=[279, 281, 282, 283])
    tokenizer.save_pretrained("saved")
    model.save_pretrained("saved")
    octet.run("export", "saved", "out")
    assert AutoTokenizer.from_pretrained("out").chat_template == tokenizer.chat_template
    config = AutoModelForCausalLM.from_pretrained("out").generation_config
    assert (config.do_sample, config.top_p) == (True, 0.5)
    assert config.eos_token_id == [279, 281, 282, 283]


@pytest.mark.parametrize("new", [[], ["<a>"]])
def test_an_export_of_bytes_that_transformers_saved_again(octet, new):
    write_random_llama("m")
    octet.run("export", "m", "saved", "data.tokenizer=bytes")
    tokenizer = AutoTokenizer.from_pretrained("saved")
    tokenizer.add_tokens(new)
    tokenizer.save_pretrained("saved")
    assert octet.json("info", "saved")["tokenizer"] == ("bpe" if new else "bytes")
    assert_same_loss(octet, "saved")
