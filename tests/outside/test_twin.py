"""The benchmark's PyTorch models are the models that octet trains, or its ratios mean nothing."""

import importlib.util
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

LENGTH = 96
MODELS = {
    "tscale": (
        ["model.dims=e256h2d4w80"],
        {"width": 256, "heads": 2, "layers": 4, "window": 80},
    ),
    "llama": (
        [
            "model.arch=llama",
            "model.width=384",
            "model.layers=2",
            "model.heads=6",
            "model.kv_heads=2",
            "model.ffn=160",
            "model.tied=true",
        ],
        {"width": 384, "heads": 6, "layers": 2, "kv_heads": 2, "ffn": 160},
    ),
}
# The twin's parameters, and the checkpoint's tensors that are stacked in each.
TSCALE_NAMES = {"qkvg": ["q", "k", "v", "gate"]}
LLAMA_NAMES = {
    "embed": ["embed_tokens.weight"],
    "attention_norm.weight": ["input_layernorm.weight"],
    "qkv": [f"self_attn.{part}_proj.weight" for part in "qkv"],
    "mix": ["self_attn.o_proj.weight"],
    "feed_norm.weight": ["post_attention_layernorm.weight"],
    "expand": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "contract": ["mlp.down_proj.weight"],
}


def load_twin(root, arch, weights):
    spec = importlib.util.spec_from_file_location("twin", root / "bench" / "twin.py")
    twin = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(twin)
    shape = twin.Shape(arch, 256, **MODELS[arch][1])
    model = (twin.TScale if arch == "tscale" else twin.Llama)(shape, LENGTH)
    names, top = (TSCALE_NAMES, "") if arch == "tscale" else (LLAMA_NAMES, "model.")
    for name, parameter in model.named_parameters():
        *layer, own = name.split(".", 2) if name.startswith("layers.") else [name]
        parts = [top + ".".join([*layer, part]) for part in names.get(own, [own])]
        parameter.data = torch.cat([weights[part] for part in parts])
    model.head_bias = weights.get("head_bias")
    return model


@pytest.mark.parametrize("arch", MODELS)
def test_the_twin_gives_octets_loss(octet, root, arch):
    text = (root / "README.md").read_bytes()
    Path("train.txt").write_bytes(text)
    Path("probe.txt").write_bytes(text[: LENGTH + 1])
    Path("run.cfg").write_text("[data]\ntrain = train.txt\nval_fraction = 0\n")
    sizes = ["train.batch=2", f"train.length={LENGTH}", "train.steps=10", "optimizer.warmup=0"]
    formats = ["precision.matmul=fp32", "precision.attention=fp32"]
    octet.run("train", "run.cfg", "run.dir=run", *sizes, *formats, *MODELS[arch][0])

    model = load_twin(root, arch, load_file("run/step-00000010/model.safetensors"))
    tokens = torch.tensor([list(text[: LENGTH + 1])])
    loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:])
    # fp32 logits agree to 1e-4, and the loss is their mean.
    assert octet.json("eval", "run", "--data", "probe.txt")["loss"] == pytest.approx(
        loss.item(), abs=1e-4
    )
