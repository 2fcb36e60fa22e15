"""Small random models that vLLM's kernels take, saved in the layouts in which their families are published."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

_DENSE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
}
_WIDE = _DENSE | {"head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_WINDOWS = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _WIDE | _WINDOWS | {"query_pre_attn_scalar": 32}
_QWEN3_5 = _DENSE | {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_SIGLIP = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

# A family's title gives its model type, its language model's settings, and those of its vision tower.
FAMILIES = {
    "Llama": ("llama", _DENSE | {"tie_word_embeddings": True}, None),
    "Qwen2": ("qwen2", _DENSE, None),
    "Qwen3": ("qwen3", _WIDE, None),
    "Qwen3-MoE": ("qwen3_moe", _WIDE | _EXPERTS, None),
    "Qwen3.5": ("qwen3_5", _QWEN3_5, _QWEN_TOWER),
    "Gemma 3, 1B": ("gemma3_text", _GEMMA, None),
    "Gemma 3, 4B and up": ("gemma3", _GEMMA, _SIGLIP | {"image_size": 32, "patch_size": 2}),
    "Mixtral": ("mixtral", _WIDE | _LOCAL_EXPERTS, None),
    "Phi-3": ("phi3", _DENSE, None),
    "SmolLM3": ("smollm3", _DENSE | {"no_rope_layers": [1, 0]}, None),
    "OLMo": ("olmo", _DENSE, None),
    "OLMo 2": ("olmo2", _DENSE, None),
    "Qwen2-MoE": ("qwen2_moe", _DENSE | _EXPERTS | {"shared_expert_intermediate_size": 64}, None),
    "Qwen3.5-MoE": ("qwen3_5_moe", _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 64}, _QWEN_TOWER),
    "Mistral": ("mistral", _WIDE | {"sliding_window": 32}, None),
    "Gemma 2": ("gemma2", _GEMMA, None),
    "Granite": ("granite", _DENSE | {"logits_scaling": 2.0, "attention_multiplier": 0.1}, None),
    "GPT-2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 2}, None),
}


def build_family(title, tokenizer_folder, folder, **changes):
    kind, text, tower = FAMILIES[title]
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    text = text | changes | {"vocab_size": len(tokenizer), "initializer_range": 0.1}
    text |= {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    if tower:
        config = AutoConfig.for_model(kind, text_config=text, vision_config=tower, initializer_range=0.1, **changes)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    else:
        AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **text)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
