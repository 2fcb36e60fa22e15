"""Faster layers for a loaded model: Liger's RMSNorm, SwiGLU and RoPE on a GPU, and oneDNN's matmuls on a CPU.

Liger's own patching goes by a model's name. Here a layer is replaced only if it is seen to compute the same.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear

from filterloop.kernels.layers.onednn_linear import onednn_linear
from filterloop.media.models import FAMILIES
from filterloop.models.loading import Model, autocast, standing_in
from filterloop.records.jobs import Runtime

_PROBE_TOKENS = 3
_ROPE = "apply_rotary_pos_emb"
_SWIGLU_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# In a smaller layer, a call to oneDNN costs more than it saves while decoding.
_FEWEST_WEIGHTS = 2**18


def suits_liger(runtime: Runtime) -> bool:
    return (runtime.device, runtime.dtype) == ("cuda", "bfloat16") and bool(find_spec("liger_kernel"))


def fuse_layers(model: Model, runtime: Runtime) -> None:
    """Only a model that computes in bfloat16 on a GPU is changed. It need not be there yet."""
    if suits_liger(runtime):
        with torch.no_grad(), autocast(runtime):
            _fuse(model, torch.device("cuda", torch.cuda.current_device()))


def _fuse(model: Model, device: torch.device) -> None:
    random = partial(torch.randn, device=device, dtype=torch.bfloat16, generator=torch.Generator(device))
    # With float32 weights, everything between the matmuls would otherwise stay in float32.
    if model.config.model_type in FAMILIES:
        # The cast must come after the media's features have been put among the embeddings.
        model.get_decoder().register_forward_pre_hook(_cast_embeddings, with_kwargs=True)
    else:
        model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.bfloat16())
    for module in model.get_decoder().modules():
        if "forward" in vars(module):
            continue
        if type(module).__name__.endswith("RMSNorm") and getattr(module, "weight", None) is not None:
            forward, width = partial(_rms_norm, module), module.weight.shape[-1]
        elif is_swiglu(module):
            forward, width = partial(_swiglu, module), module.gate_proj.in_features
        else:
            _fuse_rope(module, random)
            continue
        takes_only_states = len(inspect.signature(module.forward).parameters) == 1
        # Some gates are clamped, which only large inputs show.
        probes = (scale * random(1, _PROBE_TOKENS, width) for scale in (1, 100))
        with standing_in(module, {weight: weight.to(device) for weight in module.parameters()}):
            if takes_only_states and all(_agree(module.forward, forward, probe) for probe in probes):
                module.forward = forward


def _cast_embeddings(decoder: Model, arguments: object, options: dict[str, Any]) -> tuple[object, dict[str, Any]]:
    return arguments, options | {"inputs_embeds": options["inputs_embeds"].bfloat16()}


def is_swiglu(module: Model) -> bool:
    """The activation is checked by name, since GELU is within bfloat16's noise of SiLU for small inputs."""
    has_projections = all(hasattr(getattr(module, name, None), "in_features") for name in _SWIGLU_PROJECTIONS)
    return has_projections and "SiLU" in type(getattr(module, "act_fn", None)).__name__


def _rms_norm(module: Model, states: Tensor) -> Any:
    from liger_kernel.transformers.functional import liger_rms_norm

    return liger_rms_norm(states, module.weight, module.variance_epsilon, in_place=False)


def _swiglu(module: Model, states: Tensor) -> Any:
    from liger_kernel.transformers.functional import liger_swiglu

    return module.down_proj(liger_swiglu(module.gate_proj(states), module.up_proj(states)))


def _fuse_rope(attention: Model, random: Callable[..., Tensor]) -> None:
    """RoPE is a global function of the architecture's source file, which vLLM's copy of the model may run too.

    So it is replaced only while this one layer runs.
    """
    source = vars(sys.modules[type(attention).__module__])
    stock, width = source.get(_ROPE), getattr(attention, "head_dim", None)
    if not (stock and width):
        return
    fused, angles = partial(_rope, stock), random(1, _PROBE_TOKENS, width // 2).repeat(1, 1, 2)

    def forward(*arguments: object, **options: object) -> object:
        source[_ROPE] = fused
        try:
            return type(attention).forward(attention, *arguments, **options)
        finally:
            source[_ROPE] = stock

    if _agree(stock, fused, *random(2, 1, 2, _PROBE_TOKENS, width), angles.cos(), angles.sin()):
        attention.forward = forward


def _rope(stock: Callable[..., Any], *inputs: Tensor, **options: object) -> Any:
    from liger_kernel.transformers.functional import liger_rope

    if len(inputs) == 4 and not options:
        query, _, cosines, _ = inputs
        if query.is_cuda and (query.dtype, query.shape[2:]) == (torch.bfloat16, cosines.shape[1:]):
            return liger_rope(*inputs)
    return stock(*inputs, **options)


def _agree(stock: Callable[..., Any], fused: Callable[..., Any], *inputs: Tensor) -> bool:
    with suppress(AttributeError, TypeError, ValueError, AssertionError, RuntimeError):
        # The stock function goes first, since Liger may overwrite its inputs.
        expected, found = (torch.stack(tuple(function(*inputs))).float() for function in (stock, fused))
        return bool((found - expected).norm() < 0.02 * expected.norm())
    return False


def speed_up_matmuls(model: Model, runtime: Runtime) -> None:
    """Use oneDNN for float32 on AMD's CPUs with AVX-512, where torch's default, Intel's MKL, runs at half speed."""
    for layer in model.modules():
        is_stock = type(layer) is Linear and "forward" not in vars(layer)
        if is_stock and suits_onednn(layer, runtime):
            layer.forward = partial(_onednn_forward, layer)


def suits_onednn(layer: Linear, runtime: Runtime) -> bool:
    is_large = layer.in_features * layer.out_features >= _FEWEST_WEIGHTS
    return is_large and (runtime.device, runtime.dtype) == ("cpu", "float32") and _onednn_is_faster()


def _onednn_is_faster() -> bool:
    """This goes by the CPU's name and not by timing, since a resumed run must round as its first part did."""
    cpu = torch.cpu.get_capabilities()
    is_wide_amd = cpu.get("cpu_name", "").startswith("AMD") and cpu.get("avx512_f", False)
    return bool(is_wide_amd and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available())


def _onednn_forward(layer: Linear, inputs: Tensor) -> Tensor:
    is_plain = type(layer.weight) is torch.nn.Parameter and layer.weight.dtype == inputs.dtype == torch.float32
    return (
        onednn_linear(inputs, layer.weight, layer.bias)
        if is_plain and inputs.numel()
        else Linear.forward(layer, inputs)
    )
