"""A model's sizes, from its config alone. It is built on torch's meta device, so no weight is read or allocated."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module, ModuleDict, ModuleList
from transformers import AutoConfig, AutoModel

from filterloop.media.models import VISION_SIDE, VISION_TOWER, family_of
from filterloop.memory.workloads import UnknownShape
from filterloop.models.loading import Model, language_model_class
from filterloop.records.jobs import JobFolder, ShapesJob
from filterloop.records.shapes import ModelShape, Shapes, VisionShape

_DENSE_TYPES = {"llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"}
_RECURRENT_LAYERS = {"linear_attention", "mamba", "recurrent", "conv", "hybrid"}
_LAYERS_WITHOUT_CACHE = {"linear_attention", "mamba", "recurrent", "conv", "mlp", "moe"}
_SLIDING_LAYERS = {"sliding_attention", "chunked_attention"}


@cache
def read_shape(folder: Path, trust_remote_code: bool = False) -> ModelShape:
    """Raise UnknownShape if transformers cannot build the model."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        with torch.device("meta"):
            try:
                model = language_model_class(folder).from_config(config, trust_remote_code=trust_remote_code)
            except ValueError:  # a reward model may be an encoder
                model = AutoModel.from_config(config, trust_remote_code=trust_remote_code)
        return _shape_of(model, config, has_vision=bool(family_of(folder)))
    except Exception as error:  # a model's own code may raise anything
        cause = str(error).strip().partition("\n")[0]
        raise UnknownShape(f"transformers cannot build {folder} from its config ({cause})") from error


def _shape_of(model: Model, config: Any, *, has_vision: bool) -> ModelShape:
    text, embeddings, output = config.get_text_config(), model.get_input_embeddings(), model.get_output_embeddings()
    stacks = [
        module
        for name, module in model.named_modules()
        if isinstance(module, ModuleList) and not re.fullmatch(VISION_SIDE, name)
    ]
    layers = max(stacks, key=_count, default=ModuleList())
    experts = (module for name, module in model.named_modules() if name.endswith(".experts"))
    width, heads = text.hidden_size, _setting(text, "num_attention_heads") or 1
    head_width = _setting(text, "head_dim") or width // heads
    latent = _setting(text, "kv_lora_rank") + _setting(text, "qk_rope_head_dim")
    window, kinds = _setting(text, "sliding_window", "attention_chunk_size"), _layer_kinds(text)
    sliding = sum(kind in _SLIDING_LAYERS for kind in kinds) if window else 0
    return ModelShape(
        parameters=_count(model),
        layer_parameters=max(map(_count, layers), default=0),
        other_parameters=_count(model) - _count(layers),
        output_parameters=0 if output is None else output.weight.numel(),
        largest_tensor=max(weight.numel() for weight in model.parameters()),
        ties_embeddings=output is not None and output.weight is embeddings.weight,
        weight_bits=_weight_bits(getattr(config, "quantization_config", None)),
        lora_widths=_lora_widths(layers),
        layers=text.num_hidden_layers,
        width=width,
        query_width=heads * head_width,
        key_value_width=latent or 2 * (_setting(text, "num_key_value_heads") or heads) * head_width,
        mlp_width=_mlp_width(text),
        vocabulary=len(embeddings.weight),
        context=_setting(text, "max_position_embeddings") or None,
        full_layers=sum(kind not in _LAYERS_WITHOUT_CACHE for kind in kinds) - sliding,
        sliding_layers=sliding,
        window=window if sliding else 0,
        state_size=sum(kind in _RECURRENT_LAYERS for kind in kinds) * _layer_state_size(text),
        has_experts=bool(_setting(text, "num_experts_per_tok")),
        has_dense_layers=text.model_type in _DENSE_TYPES,
        can_be_sharded=bool(stacks) and not any(isinstance(module, ModuleList | ModuleDict) for module in experts),
        vision=_vision_shape(model, config) if has_vision else None,
    )


def _count(module: Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _setting(config: Any, *names: str) -> int:
    """Return the first of these settings that the config has, or 0. Of a list by layer, return the largest."""
    values = (getattr(config, name, None) for name in names)
    value = next(filter(None, values), 0)
    return int(max(value) if isinstance(value, list | tuple) else value)


def _layer_kinds(text: Any) -> list[str]:
    if kinds := getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None):
        return list(kinds)
    kind = "sliding_attention" if _setting(text, "num_attention_heads") else "mamba"
    return [kind for _ in range(text.num_hidden_layers)]


def _layer_state_size(text: Any) -> int:
    if value_heads := _setting(text, "linear_num_value_heads"):
        keys, values = text.linear_num_key_heads * text.linear_key_head_dim, value_heads * text.linear_value_head_dim
        return int(values * text.linear_key_head_dim + (2 * keys + values) * text.linear_conv_kernel_dim)
    inner = (_setting(text, "mamba_expand", "expand") or 2) * int(text.hidden_size)
    return inner * (_setting(text, "mamba_d_state", "ssm_state_size", "state_size") or 128)


def _mlp_width(text: Any) -> int:
    plain = _setting(text, "intermediate_size", "n_inner", "ffn_dim") or 4 * int(text.hidden_size)
    if not (chosen := _setting(text, "num_experts_per_tok")):
        return plain
    expert = _setting(text, "moe_intermediate_size") or plain
    shared = _setting(text, "shared_expert_intermediate_size") + _setting(text, "n_shared_experts") * expert
    # Each expert also gets its own copy of the token.
    return chosen * (expert + int(text.hidden_size)) + shared


def _lora_widths(layers: ModuleList) -> dict[str, int]:
    widths: Counter[str] = Counter()
    for path, module in layers.named_modules():
        name = path.rpartition(".")[2]
        for part, weight in module.named_parameters(recurse=False):
            if part == "weight" and weight.dim() == 2:
                widths[name] += sum(weight.shape)
            elif name == "experts" and weight.dim() == 3:
                # PEFT doubles the rank where one tensor holds two projections.
                widths[part] += (2 if part == "gate_up_proj" else 1) * len(weight) * sum(weight.shape[1:])
    return dict(widths)


def _weight_bits(quantization: dict[str, Any] | None) -> int | None:
    """An unknown method counts as the smallest, so that nothing is refused that would fit."""
    if not quantization:
        return None
    has_eight = quantization.get("load_in_8bit") or "8" in str(quantization.get("quant_method"))
    return int(quantization.get("bits") or (8 if has_eight else 4))


def _vision_shape(model: Model, config: Any) -> VisionShape:
    vision = config.vision_config
    width = _setting(vision, "embed_dim", "hidden_size")
    tower = (weight for name, weight in model.named_parameters() if re.fullmatch(VISION_TOWER, name))
    return VisionShape(
        parameters=sum(weight.numel() for weight in tower),
        layers=_setting(vision, "depth", "num_hidden_layers"),
        width=width,
        mlp_width=_setting(vision, "intermediate_size") or 4 * width,
        patches_per_token=(_setting(vision, "spatial_merge_size") or _setting(config, "scale_factor") or 1) ** 2,
    )


def run(job: ShapesJob, folder: JobFolder) -> None:
    """The worker's job of reading shapes for the orchestrator's memory plan."""
    found, failures = {}, {}
    for model in job.models:
        try:
            found[str(model)] = read_shape(model, job.config.trust_remote_code)
        except UnknownShape as error:
            failures[str(model)] = str(error)
    Shapes(found=found, failures=failures).write(job.output)
