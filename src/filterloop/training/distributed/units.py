"""Making a model's passes alike on all ranks, which exchange weights and gradients in the middle of them.

Each decoder layer is gathered while it runs. All else is gathered for the whole pass, so it does not matter how many
pictures a rank shows to the vision tower, nor that the fused head reads its weight without calling its layer.
"""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from filterloop.errors import BadInput
from filterloop.media.models import VISION_SIDE
from filterloop.models.loading import Model, inside_peft
from filterloop.records.jobs import LearningJob


def recomputes_layers(job: LearningJob) -> bool:
    setting = job.config.train.gradient_checkpointing
    return job.runtime.device != "cpu" if setting == "auto" else setting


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
    """Make a pass without pictures give the vision weights gradients too, at the same moment as one with pictures."""
    names = [
        name for name, weight in model.named_parameters() if weight.requires_grad and re.fullmatch(VISION_SIDE, name)
    ]
    zeros: list[Tensor] = []

    def make_zero(module: Module, inputs: object) -> None:
        # The parameters are looked up by name, since FSDP puts others in their places during a pass.
        zeros[:] = [_ZeroOf.apply(*map(model.get_parameter, names))]

    def add_zero(module: Module, tokens: object, embeddings: Tensor) -> Tensor:
        return embeddings + zeros.pop() if zeros else embeddings

    if names:
        # What is computed first is reached last by the backward pass, and a gradient is complete only then.
        inside_peft(model).base_model.register_forward_pre_hook(make_zero, prepend=True)
        model.get_input_embeddings().register_forward_hook(add_zero)


class _ZeroOf(torch.autograd.Function):
    """A zero that depends on these weights without reading them."""

    @staticmethod
    def forward(context: Any, *weights: Tensor) -> Tensor:
        context.layouts = [(weight.shape, weight.dtype) for weight in weights]
        return weights[0].new_zeros(())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradients[0].new_zeros((), dtype=dtype).expand(shape) for shape, dtype in context.layouts)
