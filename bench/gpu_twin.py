#!/usr/bin/env python3
"""Times a llama's matmuls, or its whole training step, in PyTorch on a GPU, and prints JSON.

It needs only torch, 2.5 or later. What this machine cannot do gives {"unable": the reason}.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attention import seconds_each

try:
    import torch
    from twin import Llama, Shape
except ImportError as error:
    print(json.dumps({"unable": str(error)}))
    raise SystemExit(0) from None

MOST_SEQUENCES = 8  # in a pass; each takes about 5 GB in the Qwen shape

Settings = dict[str, str]  # as `octet train --dry-run --json` gives them


def shape_of(settings: Settings) -> Shape:
    keys = ("width", "layers", "heads", "kv_heads", "ffn")
    sizes = {key: int(settings[f"model.{key}"]) for key in keys}
    return Shape("llama", int(settings["data.vocab_size"]), **sizes)


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def product(matmul: str, tokens: int, inputs: int, outputs: int) -> Callable[[], object]:
    """X times the transpose of W, on random operands. fp8 has a scale for each row of both."""
    x, w = torch.randn(tokens, inputs), torch.randn(outputs, inputs)
    if matmul == "bf16":
        x, w = x.bfloat16(), w.bfloat16()
        return lambda: x @ w.T
    dtype = torch.int8 if matmul == "int8" else torch.float8_e4m3fn
    x, w = ((32 * values).clamp(-127, 127).to(dtype) for values in (x, w))
    if matmul == "int8":
        return lambda: torch._int_mm(x, w.T)
    x_scales, w_scales = torch.rand(tokens, 1), torch.rand(1, outputs)
    return lambda: torch._scaled_mm(x, w.T, x_scales, w_scales, out_dtype=torch.bfloat16)


def time_matmuls(settings: Settings) -> dict[str, Any]:
    """Operations a second, by format and then by the weight's "OUTxIN"."""
    shape = shape_of(settings)
    tokens = int(settings["train.micro_batch"]) * int(settings["train.length"])
    heads = (shape.heads + 2 * shape.kv_heads) * (shape.width // shape.heads)
    weights = [(rows, shape.width) for rows in (heads, shape.width, 2 * shape.ffn)]
    weights.append((shape.width, shape.ffn))

    def rate(matmul: str, outputs: int, inputs: int) -> float:
        multiply = product(matmul, tokens, inputs, outputs)
        multiply()  # loads the kernel
        return 2 * tokens * inputs * outputs / seconds_each(multiply, wait)

    rates: dict[str, Any] = {}
    for matmul in ("int8", "fp8", "bf16"):
        try:
            rates[matmul] = {f"{rows}x{cols}": rate(matmul, rows, cols) for rows, cols in weights}
        except (RuntimeError, ValueError) as error:  # the card or this PyTorch lacks the format
            rates[matmul] = {"unable": str(error).partition("\n")[0]}
    return rates


def time_step(settings: Settings) -> dict[str, Any]:
    """fp32 weights, bf16 autocast, clipping and the fused AdamW. Compiling would take minutes."""
    shape = shape_of(settings)
    batch, length = int(settings["train.batch"]), int(settings["train.length"])
    model = Llama(shape, length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step(sequences: int, micro_batch: int) -> None:
        optimizer.zero_grad()
        for tokens in torch.randint(shape.vocab, (sequences, length + 1)).split(micro_batch):
            with torch.autocast(tokens.device.type, torch.bfloat16):
                logits = model(tokens[:, :-1]).flatten(0, 1)
                loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
            del logits
            torch.autograd.backward(loss * len(tokens) / sequences)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        wait()

    def fits(micro_batch: int) -> bool:
        """Also the warm-up. A second pass runs beside the first one's gradients."""
        try:
            step(2 * micro_batch, micro_batch)
        except torch.OutOfMemoryError:
            return False
        return True

    step(1, 1)  # allocates the optimizer's state
    micro_batch = min(MOST_SEQUENCES, batch)
    while micro_batch > 1 and not fits(micro_batch):
        micro_batch //= 2
    start = time.perf_counter()
    step(batch, micro_batch)
    pace = batch * length / (time.perf_counter() - start)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return {
        "tokens_per_s": pace,
        "tparams_per_s": parameters * pace * 1e-12,
        "micro_batch": micro_batch,
    }


def measure(work: str, settings: Settings, device: str) -> dict[str, Any]:
    if device != "cpu" and not torch.cuda.is_available():
        return {"unable": "PyTorch finds no GPU"}
    try:
        with torch.device(device):
            return time_matmuls(settings) if work == "matmuls" else time_step(settings)
    except torch.OutOfMemoryError:
        return {"unable": "PyTorch needs more memory than the card has"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["matmuls", "step"])
    parser.add_argument("settings", type=Path, help="a JSON object of octet's settings")
    parser.add_argument("device", nargs="?", default="cuda", choices=["cuda", "cpu"])
    options = parser.parse_args()
    print(
        json.dumps(measure(options.work, json.loads(options.settings.read_text()), options.device))
    )


if __name__ == "__main__":
    main()
