"""AdamW, with clipping, decay and a schedule, against PyTorch's."""

import pytest
import torch
from safetensors.torch import load_file
from support import runs
from support.runs import FP32, LLAMA

BETA1, BETA2, EPS, DECAY, CLIP = 0.8, 0.99, 1e-6, 0.2, 0.5


def read(step, name):
    return load_file(runs.checkpoint(step=step) / f"{name}.safetensors")


def test_adamw_is_pytorchs(octet, tiny):
    """A step's clipped gradient is recovered from the first moments before and after it."""
    settings = {"beta1": BETA1, "beta2": BETA2, "eps": EPS, "weight_decay": DECAY, "clip": CLIP}
    overrides = [f"optimizer.{key}={value}" for key, value in settings.items()]
    octet.run("train", tiny, *LLAMA, *FP32, *overrides, "run.save_every=1", "run.keep=0")

    weights = {name: tensor.double() for name, tensor in read(1, "model").items()}
    groups = [
        {"params": [tensor], "weight_decay": DECAY if tensor.dim() == 2 else 0}
        for tensor in weights.values()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(BETA1, BETA2), eps=EPS)
    moments = read(1, "optimizer")
    for name, tensor in weights.items():
        optimizer.state[tensor] = {
            "step": torch.tensor(1.0),
            "exp_avg": moments[f"first.{name}"].double(),
            "exp_avg_sq": moments[f"second.{name}"].double(),
        }

    for line in runs.metrics()[1:]:
        before, moments = moments, read(line["step"], "optimizer")
        for name, tensor in weights.items():
            old, new = before[f"first.{name}"].double(), moments[f"first.{name}"].double()
            tensor.grad = (new - BETA1 * old) / (1 - BETA1)
        norm = torch.cat([tensor.grad.flatten() for tensor in weights.values()]).norm()
        assert norm.item() == pytest.approx(min(CLIP, line["grad_norm"]), rel=1e-5)
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
        for name, ours in read(line["step"], "model").items():
            # A step moves a weight by about 2e-3; fp32 rounds one near 1 by 6e-8, twice a step.
            torch.testing.assert_close(ours.double(), weights[name], rtol=0, atol=1e-6)
