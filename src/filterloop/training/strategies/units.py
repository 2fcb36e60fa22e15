"""Making a model's passes alike on all ranks, which exchange weights and gradients in the middle of them.

Each decoder layer is gathered while it runs. All else is gathered for the whole pass, so it does not matter how many
pictures a rank shows to the vision tower, nor that the fused head reads its weight without calling its layer.
"""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from filterloop.engines.models import Model
from filterloop.errors import BadInput
from filterloop.media.models import VISION_SIDE


def decoder_layers(model: Model) -> list[Module]:
    stacks = [
        module
        for name, module in model.named_modules()
        if isinstance(module, ModuleList) and not re.fullmatch(VISION_SIDE, name)
    ]
    if not stacks:
        raise BadInput("The model has no list of layers by which to divide it. Set compute.strategy to ddp or zero2.")
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters())))


def require_experts_in_one_module(model: Model) -> None:
    for name, module in model.named_modules():
        if name.endswith(".experts") and isinstance(module, ModuleList | torch.nn.ModuleDict):
            raise BadInput(
                f"{name} has a module for each expert, so ranks would wait for each other in different ones. "
                "Set compute.strategy to ddp."
            )


def always_reach_the_vision_side(model: Model) -> None:
    """A pass without pictures then gives it gradients too, at the same moment as a pass with pictures does."""
    names = [
        name for name, weight in model.named_parameters() if weight.requires_grad and re.fullmatch(VISION_SIDE, name)
    ]

    def tie(module: Module, tokens: object, embeddings: Tensor) -> Tensor:
        # By name, since FSDP puts other parameters in their places during a pass.
        tied: Tensor = _WithZeroGradients.apply(embeddings, *map(model.get_parameter, names))
        return tied

    if names:
        # Tokens are embedded before any picture is seen, so this is the last place that a backward pass reaches.
        model.get_input_embeddings().register_forward_hook(tie)


class _WithZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, embeddings: Tensor, *weights: Tensor) -> Tensor:
        context.layouts = [(weight.shape, weight.dtype) for weight in weights]
        return embeddings.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        [gradient] = gradients
        return gradient, *(gradient.new_zeros((), dtype=dtype).expand(shape) for shape, dtype in context.layouts)
