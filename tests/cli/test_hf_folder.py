"""Hugging Face folders as MODEL."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.model_files import LLAMA, LLAMA3_SCALING, write_json, write_random_llama
from support.runs import FP32

SCORE = ["--data", "val.txt", "data.tokenizer=bytes", "run.device=cpu", "run.threads=1", *FP32]
INDEX = "llama/model.safetensors.index.json"


@pytest.fixture
def weights():
    """Writes llama/ and val.txt."""
    Path("val.txt").write_text("Round the rugged rock the ragged rascal ran.")
    return write_random_llama("llama")


def loss(octet, folder="llama"):
    return octet.json("eval", folder, *SCORE)["loss"]


def refusal(octet):
    return octet.refuses("eval", "llama", *SCORE)


def configure(*absent, **changes):
    write_json("llama/config.json", {k: v for k, v in (LLAMA | changes).items() if k not in absent})


def shard(weights):
    Path("llama/model.safetensors").unlink()
    files = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, f"llama/{file}")
    write_json(INDEX, {"weight_map": files})
    return files


def test_shards_links_and_a_byte_order_mark_change_nothing(octet, weights):
    expected = loss(octet)
    shard(weights)
    assert loss(octet) == expected
    config = Path("llama/config.json")
    config.write_text("\ufeff" + config.read_text().replace(",", ",\r\n"), encoding="utf-8")
    snapshot = Path("snapshots/main")
    snapshot.mkdir(parents=True)
    for blob in Path("llama").iterdir():
        (snapshot / blob.name).symlink_to("../.." / blob)
    assert loss(octet, "snapshots/main/") == expected


def test_the_configs_of_transformers_4_and_5_agree(octet, weights):
    plain = loss(octet)
    configure("rope_theta", rope_parameters={"rope_type": "default", "rope_theta": 5000})
    assert loss(octet) == plain
    configure(rope_scaling=None, attention_bias=False, attention_dropout=0.1, hidden_size=96.0)
    assert loss(octet) == plain
    configure("rope_theta")
    assert loss(octet) != plain
    configure(rope_scaling=LLAMA3_SCALING)
    scaled = loss(octet)
    assert scaled != plain
    configure("rope_theta", rope_parameters=LLAMA3_SCALING | {"rope_theta": 5000.0})
    assert loss(octet) == scaled


def test_a_tied_table_may_have_either_name(octet, weights):
    table, head = "model.embed_tokens.weight", "lm_head.weight"
    weights[head] = weights[table].copy()
    save_file(weights, "llama/model.safetensors")
    expected = loss(octet)
    configure(tie_word_embeddings=True)
    for absent in [None, table, head]:
        save_file({k: v for k, v in weights.items() if k != absent}, "llama/model.safetensors")
        assert loss(octet) == expected


def test_fp16_weights_are_read_exactly(octet, weights):
    halves = {name: weight.astype(np.float16) for name, weight in weights.items()}
    save_file({k: v.astype(np.float32) for k, v in halves.items()}, "llama/model.safetensors")
    expected = loss(octet)
    save_file(halves, "llama/model.safetensors")
    assert loss(octet) == expected


def test_generation_stops_at_the_ids_of_either_config(octet, weights):
    def generate():
        flags = ["--prompt=a", "--temperature=0", "--tokens=6"]
        return octet.json("generate", "llama", *flags, *SCORE[2:])["ids"]

    ids = generate()
    assert len(set(ids[:4])) == 4
    configure(eos_token_id=ids[3])
    assert generate() == ids[:3]
    write_json("llama/generation_config.json", {"eos_token_id": [258, ids[2]]})
    assert generate() == ids[:2]


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("model_type", "phi3", 'model_type = "phi3"'),
        ("architectures", ["LlamaForSequenceClassification"], "architectures"),
        ("attention_bias", True, "attention_bias = true"),
        ("mlp_bias", True, "mlp_bias"),
        ("hidden_act", "gelu", 'hidden_act = "gelu"'),
        ("sliding_window", 128, "sliding_window"),
        ("partial_rotary_factor", 0.5, "partial_rotary_factor"),
        ("auto_map", {"AutoModel": "x" * 100}, "auto_map is not supported"),
        ("quantization_config", {"quant_method": "gptq"}, "quantization_config"),
        ("rope_scaling", {"type": "dynamic", "factor": 2}, 'rope_scaling: type = "dynamic"'),
        ("rope_parameters", {"rope_type": "longrope"}, 'rope_parameters: rope_type = "longrope"'),
        ("rope_scaling", {"rope_type": "yarn", "factor": 2, "truncate": False}, "truncate = false"),
        ("rope_scaling", {"rope_type": "llama3"}, "factor is missing"),
        ("rope_scaling", LLAMA3_SCALING | {"high_freq_factor": 1}, "above low_freq_factor"),
        ("head_dim", 80, "64, 128 or 256"),
        ("hidden_size", None, "hidden_size is missing"),
        ("hidden_size", "96", "hidden_size must be a whole number"),
        ("vocab_size", 2**40, "vocab_size must be a whole number"),
        ("num_attention_heads", 0, "num_attention_heads"),
        ("rms_norm_eps", -1, "rms_norm_eps"),
        ("tie_word_embeddings", "no", "tie_word_embeddings"),
        ("eos_token_id", ["</s>"], "eos_token_id"),
        ("octet", {"export_version": 2}, "newer octet"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(octet, weights, key, value, words):
    configure(**{key: value})
    message = refusal(octet)
    assert "llama/config.json" in message
    assert words in message


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_cut_short_is_named(octet, weights, name):
    path = Path("llama", name)
    whole = path.read_bytes()
    for size in [0, 5, 100, len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert str(path) in refusal(octet)


def test_weights_that_do_not_fit_the_config_are_named(octet, weights):
    name = "model.layers.1.mlp.up_proj.weight"
    spoilt = weights[name].copy()
    spoilt[-1, -1] = np.nan
    for tensor, words in [
        (weights[name].T.copy(), "does not have the shape [64, 96]"),
        (weights[name].astype(np.int8), f"no tensor {name}_scale"),
        (weights[name].astype(np.int32), "integers"),
        (spoilt, "not finite"),
    ]:
        save_file(weights | {name: tensor}, "llama/model.safetensors")
        message = refusal(octet)
        assert name in message
        assert words in message
    configure(num_hidden_layers=3)
    assert "no tensor model.layers.2." in refusal(octet)
    Path("llama/model.safetensors").rename("llama/pytorch_model.bin")
    assert "only safetensors" in refusal(octet)


def test_an_index_names_only_files_in_its_folder(octet, weights):
    shutil.copy("llama/model.safetensors", "outside.safetensors")
    files = shard(weights)
    for file in ["../outside.safetensors", str(Path("outside.safetensors").resolve()), "..", ""]:
        write_json(INDEX, {"weight_map": files | {"model.norm.weight": file}})
        assert "not the name of a safetensors file in this folder" in refusal(octet)
    write_json(INDEX, {"weight_map": files | {"model.norm.weight": None}})
    assert "no file for the tensor model.norm.weight" in refusal(octet)
    write_json(INDEX, {"weight_map": files})
    Path("llama/model-1.safetensors").unlink()
    assert "llama/model-1.safetensors" in refusal(octet)
