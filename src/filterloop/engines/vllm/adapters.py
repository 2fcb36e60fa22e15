"""A LoRA adapter in the form in which a vLLM server applies it, so that no whole model has to be sent."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from filterloop.engines.vllm.weights import Gather
from filterloop.models.loading import TRAINED_ADAPTER, Model, inside_peft

# vLLM silently skips a module that it does not know. It knows these in every decoder that has them.
_KNOWN = {"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_proj", "up_proj", "gate_up_proj", "down_proj"}


@dataclass(frozen=True)
class PlainAdapter:
    layers: dict[str, Any]
    """PEFT's layers, by their names in the checkpoint."""
    rank: int

    @classmethod
    def of(cls, model: Model) -> Self | None:
        """Return None unless the model has plain LoRA of one rank, on a decoder's usual projections alone."""
        plain, layers = inside_peft(model), {}
        in_decoder = set(plain.get_decoder().modules())
        for name, layer in plain.named_modules():
            if not isinstance(layer, LoraLayer):
                continue
            base = layer.get_base_layer()
            is_usual = type(base) is torch.nn.Linear and layer in in_decoder and name.rpartition(".")[2] in _KNOWN
            if (
                not is_usual
                or layer.lora_variant
                or layer.lora_bias.get(TRAINED_ADAPTER)
                or TRAINED_ADAPTER not in layer.r
            ):
                return None
            weight = torch.empty(base.out_features, base.in_features, device="meta")
            (stored, unchanged), *others = revert_weight_conversion(plain, {f"{name}.weight": weight}).items()
            if others or unchanged is not weight:
                return None
            layers[stored.removesuffix(".weight")] = layer
        ranks = {layer.r[TRAINED_ADAPTER] for layer in layers.values()}
        return (
            cls(layers, ranks.pop()) if len(ranks) == 1 and model.peft_config[TRAINED_ADAPTER].bias == "none" else None
        )

    @torch.no_grad()
    def weights(self, gather: Gather) -> dict[str, Tensor]:
        """Return the two matrices of each layer. Its scale is folded into the second."""
        weights = {}
        for name, layer in self.layers.items():
            first, second = (gather(side[TRAINED_ADAPTER].weight).cpu() for side in (layer.lora_A, layer.lora_B))
            weights[f"base_model.model.{name}.lora_A.weight"] = first.contiguous()
            weights[f"base_model.model.{name}.lora_B.weight"] = (second * layer.scaling[TRAINED_ADAPTER]).contiguous()
        return weights


def write_adapter(weights: dict[str, Tensor], folder: Path) -> None:
    rank = len(next(iter(weights.values())))
    settings = {"r": rank, "lora_alpha": rank, "target_modules": sorted({name.split(".")[-3] for name in weights})}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(weights, folder / "adapter_model.safetensors")
