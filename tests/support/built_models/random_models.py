"""Small models of several architectures, with weights large enough for their attention to matter."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_GROUPED = _SHAPE | {"num_key_value_heads": 2}
_LLAMA4 = {"head_dim": 16, "intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0]}
FAMILIES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 16},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "mistral": _GROUPED | {"sliding_window": 4},
    "qwen3_moe": _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma3_text": _GROUPED | {"head_dim": 16, "layer_types": ["full_attention"] * 2},
    "llama4_text": _GROUPED | _LLAMA4 | {"floor_scale": 9},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def random_model(family, device="cpu", **changes):
    torch.manual_seed(0)
    special = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    config = AutoConfig.for_model(family, vocab_size=64, initializer_range=0.3, **special, **FAMILIES[family] | changes)
    return AutoModelForCausalLM.from_config(config).to(device).eval()
