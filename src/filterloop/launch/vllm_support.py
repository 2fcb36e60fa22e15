"""What a model's config shows that vLLM cannot do. All else is found by a probe when vLLM starts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filterloop.config.schema import RolloutSpec
from filterloop.errors import BadInput
from filterloop.records.checkpoints import Checkpoint
from filterloop.records.jobs import Runtime

_EMBEDDING_MODULES = {"embed_tokens", "lm_head", "wte"}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


def require_vllm_support(config: RolloutSpec, runtime: Runtime, start: Checkpoint, *, trains: bool) -> None:
    if runtime.engine not in ("vllm", "vllm-server"):
        return
    whole = _read(start.model / "config.json")
    model = whole | whole.get("text_config", {})
    adapter = _read(start.adapter / "adapter_config.json") if start.adapter else {}
    obstacles = (_in_training if trains else _in_inference)(config, model, adapter)
    if "linear_attention" in (model.get("layer_types") or ()) and runtime.dtype == "float32":
        obstacles = iter(["its linear attention has no kernel for float32, which compute.dtype asks for"])
    if obstacle := next(obstacles, None):
        raise BadInput(
            f"vLLM cannot run this {whole.get('model_type')} model: {obstacle}. "
            f"Change that, or set {'train' if trains else 'infer'}.engine to transformers."
        )


def _in_training(config: RolloutSpec, model: dict[str, Any], adapter: dict[str, Any]) -> Iterator[str]:
    if model.get("quantization_config"):
        yield "the weights of `model` are quantized, so trained ones cannot be copied over them"
    if not (lora := config.train.lora):
        return
    if adapter.get("modules_to_save") or adapter.get("trainable_token_indices"):
        yield "the adapter holds whole layers, which cannot be merged"
    modules = adapter.get("target_modules") if adapter else lora.modules
    if model.get("tie_word_embeddings") and isinstance(modules, list) and _EMBEDDING_MODULES & set(modules):
        yield "the adapter changes tied embeddings, which cannot be merged"


def _in_inference(config: RolloutSpec, model: dict[str, Any], adapter: dict[str, Any]) -> Iterator[str]:
    if (heads := model.get("num_attention_heads")) and heads % config.tensor_parallel:
        yield f"its {heads} attention heads cannot be divided by compute.tensor_parallel ({config.tensor_parallel})"
    is_quantized = model.get("quantization_config") or config.infer.quantizes
    if not (is_quantized and (adapter or config.train.lora)):
        return
    apart = "an adapter cannot be merged into quantized weights, and vLLM would not apply"
    if adapter.get("use_dora") or adapter.get("modules_to_save"):
        yield f"{apart} one with DoRA or whole layers"
    trains_all_layers = config.train.lora and config.train.lora.modules == "all-linear"
    if any(map(model.get, _EXPERTS)) and (adapter.get("target_parameters") if adapter else trains_all_layers):
        yield f"{apart} it to the experts"


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"model: cannot read {file}: {error}") from None
