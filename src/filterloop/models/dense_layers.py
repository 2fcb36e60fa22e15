"""Sending packed rows through `dense_layer`, in the models whose layers it describes."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from filterloop.kernels.attention.shared_prompt import PackedRow
from filterloop.kernels.layers.dense_layer import LayerCall, LayerSteps, dense_layer
from filterloop.kernels.layers.onednn_linear import OneDnnSteps
from filterloop.models.fused_layers import is_swiglu, suits_liger, suits_onednn
from filterloop.models.loading import Model, all_gather_object, autocast, standing_in
from filterloop.models.shared_prompt import PackedAttention, computing_dtype, takes_own_attention
from filterloop.records.jobs import Runtime

# Layers are listed by name, since others differ in what no probe reaches: clamps, or scales that set in late in a row.
_KINDS = {
    f"transformers.models.{family}.modeling_{family}.{name}DecoderLayer"
    for family, name in {
        "llama": "Llama",
        "mistral": "Mistral",
        "qwen2": "Qwen2",
        "qwen3": "Qwen3",
        "qwen2_vl": "Qwen2VL",
        "qwen2_5_vl": "Qwen2_5_VL",
        "qwen3_vl": "Qwen3VLText",
    }.items()
}
_MOST_NOISE = {"float32": 1e-4, "bfloat16": 0.05}


def use_dense_layers(model: Model, runtime: Runtime, device: torch.device, *, in_order: bool = False) -> None:
    """Other models, those with adapters, and all inputs but packed rows are left to transformers.

    Call after `checkpoint_layers`. A layer's parts are then not called, so nothing may depend on their hooks.
    With `in_order`, weights get their gradients in one order in every pass, which costs a call for each. All ranks
    must then call it together.
    """
    layers = [module for module in model.modules() if _is_dense(module)]
    if not (takes_own_attention(model) and len(layers) == model.config.get_text_config().num_hidden_layers):
        return
    steps = _fastest_steps(layers[0], runtime)
    reason = _why_it_differs(layers[0], steps, runtime, device)
    if in_order and torch.distributed.is_initialized():
        # transformers' layers have another order, so one rank's reason holds for all.
        reason = next(filter(None, all_gather_object(reason)), None)
    if reason:
        warnings.warn(f"The faster backward pass is not used, because {reason}.", stacklevel=1)
        return
    for layer in layers:
        layer.forward = _Forward(layer, steps, is_last=layer is layers[-1], in_order=in_order)
        # `_Forward` now does the checkpointing. Some versions of transformers would do it around any `forward`.
        layer.gradient_checkpointing = False


def _is_dense(module: Model) -> bool:
    if f"{type(module).__module__}.{type(module).__name__}" not in _KINDS:
        return False
    projections = [part for name, part in module.named_modules() if name.endswith("_proj")]
    return all(type(part) is torch.nn.Linear for part in projections) and is_swiglu(module.mlp)


def _fastest_steps(layer: Model, runtime: Runtime) -> LayerSteps:
    if suits_liger(runtime):
        from filterloop.kernels.layers.liger_steps import LigerSteps

        return LigerSteps()
    return OneDnnSteps() if suits_onednn(layer.self_attn.q_proj, runtime) else LayerSteps()


class _Forward:
    def __init__(self, layer: Model, steps: LayerSteps, *, is_last: bool = False, in_order: bool = False) -> None:
        self._layer = layer
        self._steps = steps
        self._is_last = is_last
        self._in_order = in_order
        self._recomputes: bool = layer.gradient_checkpointing
        # The weights themselves are replaced, by FSDP and for sampling.
        self._places = {
            f"{path}.{name}": (part, name)
            for path, part in layer.named_modules()
            for name, _ in part.named_parameters(recurse=False)
        }

    def __call__(self, states: Tensor, *arguments: object, **options: Any) -> Any:
        layer, attention = self._layer, options.get("own_attention")
        if not isinstance(attention, PackedAttention):
            stock = partial(type(layer).forward, layer, **options)
            if self._recomputes and layer.training and torch.is_grad_enabled():
                return checkpoint(stock, states, *arguments, use_reentrant=False)
            return stock(states, *arguments)
        weights = {path: getattr(*place) for path, place in self._places.items()}
        if self._in_order:
            # Autograd serves one node's weights in an order that depends on what else waits, such as a vision tower.
            weights = {path: weight.view_as(weight) for path, weight in weights.items()}
        (cosines, sines), width = options["position_embeddings"], layer.self_attn.head_dim
        heads, key_heads = (len(weights[f"self_attn.{part}_proj.weight"]) // width for part in "qk")
        dtype = computing_dtype(weights["self_attn.q_proj.weight"])
        call = LayerCall(
            steps=self._steps,
            attention=attention.row.fastest_attention(dtype, heads, key_heads, width),
            scale=layer.self_attn.scaling,
            angles=(cosines[0], sines[0]),
            epsilon=layer.input_layernorm.variance_epsilon,
            dtype=dtype,
            recomputes=self._recomputes,
            unread=attention.row.prefix_tokens if self._is_last else 0,
        )
        return dense_layer(states, weights, call)


def _why_it_differs(layer: Model, steps: LayerSteps, runtime: Runtime, device: torch.device) -> str | None:
    """Say why our layer's output or gradients differ from transformers' here. Random weights keep the noise known."""
    random = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
    row, dtype = PackedRow([([0] * 9, [[0] * 5, [0] * 3])], device), getattr(torch, runtime.dtype)
    states, direction = random(2, 1, len(row.tokens), layer.input_layernorm.weight.shape[0]).to(dtype)
    angles = random(1, len(row.tokens), layer.self_attn.head_dim // 2).repeat(1, 1, 2).to(dtype)
    options = {"own_attention": PackedAttention(row), "position_embeddings": (angles.cos(), angles.sin())}

    def results(forward: Any) -> tuple[Tensor, ...]:
        with autocast(runtime):
            output = forward(states, **options)
        return output, *torch.autograd.grad(output, [states, *layer.parameters()], direction)

    weights = {one: random(one.shape).div_(one.shape[-1] ** 0.5 if one.dim() > 1 else 1) for one in layer.parameters()}
    with torch.enable_grad(), standing_in(layer, weights):
        states = states.clone().requires_grad_()
        try:
            pairs = zip(results(layer.requires_grad_()), results(_Forward(layer, steps)), strict=True)
            gaps = torch.stack([(found - stock).float().norm() / stock.float().norm() for stock, found in pairs])
        except Exception as error:  # Triton's are of its own kinds
            return f"its check failed with {type(error).__name__}: {error}"
    gap = gaps.max().item()
    return None if gap < _MOST_NOISE[runtime.dtype] else f"it differs from transformers' by {gap:.2g}"
