"""Our llama, reference and real, against the logits and gradients of transformers."""

import torch
from support import golden
from transformers import LlamaConfig, LlamaForCausalLM

# The shapes of example_llama in tests/support/example_model.c.
SHAPES = {
    "llama_grouped": {
        "vocab_size": 67,
        "hidden_size": 96,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "intermediate_size": 160,
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-2,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "llama_tied": {
        "vocab_size": 131,
        "hidden_size": 128,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "intermediate_size": 96,
        "rope_theta": 500.0,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    },
}


def save_golden(name, shape):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **shape)).double()
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data = 1 + 0.5 * torch.randn_like(weight)
        else:
            weight.data = torch.randn_like(weight) / weight.shape[1] ** 0.5
    tokens = torch.randint(shape["vocab_size"], (2, 97))
    logits = model(tokens[:, :-1]).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    golden.save(name, dict(model.named_parameters()), loss, tokens=tokens, logits=logits)


def test_logits_and_gradients_match_transformers(octet):
    for name, shape in SHAPES.items():
        save_golden(name, shape)
    golden.check(octet, "llama")
