"""octet's tscale model, for AutoModelForCausalLM.from_pretrained(..., trust_remote_code=True)."""

# mypy: allow-subclassing-any
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils.versions import require_version

require_version("transformers>=5.27")  # under another name, the cache would be ignored in silence

HEAD = 128  # the width of a head, and of the runs of values that are normalised together
WAYS = 4  # how many gate values each value of a head is multiplied by


class TScaleConfig(PreTrainedConfig):
    model_type = "octet_tscale"

    def __init__(self, **options: Any) -> None:
        self.vocab_size = 256
        self.hidden_size = 256
        self.intermediate_size = HEAD
        self.num_hidden_layers = 2
        self.num_attention_heads = 1
        self.attention_window = 64
        self.use_cache = True
        super().__init__(**{"tie_word_embeddings": False, **options})


def matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Only the products run in the weights' type; everything between them is float32."""
    return nn.functional.linear(x.to(weight.dtype), weight).float() / math.sqrt(weight.shape[1])


def norm(x: Tensor) -> Tensor:
    runs = x.unflatten(-1, (-1, HEAD))
    return (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + 1e-6)).flatten(-2)


def rope(x: Tensor, positions: Tensor) -> Tensor:
    """x is [batch, heads, tokens, HEAD], and positions are [batch, tokens]."""
    speeds = 500000 ** -(torch.arange(0, HEAD, 2, device=x.device) / HEAD)
    angles = positions[:, None, :, None] * speeds
    cos, sin = angles.cos(), angles.sin()
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


def window_and_slope(config: TScaleConfig, layer: int) -> tuple[int, float]:
    """How far back a layer looks, and how many bits each step back takes off a score."""
    if config.num_hidden_layers == 1:
        return config.attention_window, 0.1
    if layer < 2 * max(1, config.num_hidden_layers // 12):
        return 1, 0
    return (config.attention_window, 0) if layer % 2 else (min(64, config.attention_window), 0.5)


class TScaleLayer(nn.Module):
    def __init__(self, config: TScaleConfig, index: int) -> None:
        super().__init__()
        width, attention = config.hidden_size, config.num_attention_heads * HEAD
        self.index = index
        self.window, self.slope = window_and_slope(config, index)
        self.q, self.k, self.v, self.gate = (matrix(attention, width) for _ in range(4))
        self.combine = matrix(width, WAYS * attention)
        self.expand = matrix(config.intermediate_size, width)
        self.contract = matrix(width, config.intermediate_size)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, distances: Tensor) -> Tensor:
        """A token never sees itself. A null slot, with score 0 and value 0, is always there."""
        scores = 0.5 / math.sqrt(HEAD) * q @ k.mT - self.slope * math.log(2) * distances
        scores = scores.masked_fill((distances < 1) | (distances > self.window), -math.inf)
        return nn.functional.pad(scores, (0, 1)).softmax(-1)[..., :-1] @ v

    def forward(self, x: Tensor, positions: Tensor, distances: Tensor, cache: Any) -> Tensor:
        normed = norm(x)
        q, k, v, gate = (
            linear(normed, weight).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for weight in (self.q, self.k, self.v, self.gate)
        )
        q, k, v, gate = rope(norm(q), positions), rope(k, positions), norm(v), norm(gate)
        if cache is not None:
            k, v = cache.update(k, v, self.index)
        attended = self.attend(q, k, v, distances)
        places = torch.arange(HEAD, device=x.device)
        gated = torch.cat([gate[..., places ^ way] * attended for way in range(WAYS)], dim=-1)
        x = x + linear(gated.transpose(1, 2).flatten(2), self.combine)
        return x + linear(norm(linear(norm(x), self.expand)).relu(), self.contract)


class TScaleForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = TScaleConfig

    def __init__(self, config: TScaleConfig) -> None:
        super().__init__(config)
        layers = range(config.num_hidden_layers)
        self.embed = matrix(config.vocab_size + 1, config.hidden_size)  # the last is for training
        self.layers = nn.ModuleList(TScaleLayer(config, index) for index in layers)
        self.head = matrix(config.vocab_size, config.hidden_size)
        self.head_bias = nn.Parameter(torch.empty(config.vocab_size))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Every weight comes from the export."""

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **unused: Any,
    ) -> CausalLMOutputWithPast:
        """Positions follow from attention_mask, which covers the cached tokens too."""
        if cache is None and use_cache:
            cache = DynamicCache()
        batch, tokens = input_ids.shape
        if attention_mask is None:
            cached = 0 if cache is None else cache.get_seq_length()
            attention_mask = input_ids.new_ones(batch, cached + tokens)
        present = attention_mask.bool()
        all_positions = present.cumsum(-1) - 1
        positions = all_positions[:, -tokens:]
        # [batch, 1, queries, keys]; padding is at distance 0, which hides it.
        distances = ((positions[:, :, None] - all_positions[:, None]) * present[:, None])[:, None]

        x = self.embed[input_ids].float()
        for layer in self.layers:
            x = layer(x, positions, distances, cache)
        logits = linear(norm(x), self.head) + self.head_bias
        loss = None
        if labels is not None:
            loss = nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return CausalLMOutputWithPast(loss, logits, cache)
