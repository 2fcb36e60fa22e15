"""A linear layer whose float32 matmuls run in oneDNN, which ships with torch.

oneDNN compiles and keeps a kernel for each shape, at milliseconds and a megabyte each. So rows go to it in blocks,
which are padded with zeros up to one of 22 sizes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from filterloop.kernels.layers.dense_layer import LayerSteps

_MOST_ROWS = 1024
_ROW_STEP = 64


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute torch's `linear` with oneDNN. The inputs may not be empty."""
    if not torch.is_grad_enabled():
        return _by_blocks(inputs, weight, bias)
    # Two weights of one node would get their gradients in no fixed order, and DeepSpeed's ranks need one.
    output: Tensor = _Linear.apply(inputs, weight, None if bias is None else bias.view_as(bias))
    return output


class OneDnnSteps(LayerSteps):
    def matmul(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _by_blocks(rows, weight, bias)

    def rows_gradient(self, gradient: Tensor, weight: Tensor, onto: Tensor | None) -> Tensor:
        found = _by_blocks(gradient, weight.T)
        return found if onto is None else onto.add_(found)

    def weight_gradient(self, gradient: Tensor, rows: Tensor) -> Tensor:
        return _weight_gradient(gradient, rows)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Under a frozen weight, as with LoRA, the inputs need not be kept.
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _by_blocks(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            _by_blocks(gradient, weight.T) if for_inputs else None,
            _weight_gradient(gradient, inputs) if for_weight else None,
            gradient.reshape(-1, len(weight)).sum(0) if for_bias else None,
        )


def _by_blocks(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    parts = [_matmul(block, weight, bias) for block in _blocks(inputs)]
    # This drops the padding. A slice would be a view, which the model could not change in place.
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).resize_(*inputs.shape[:-1], len(weight))


def _weight_gradient(gradient: Tensor, inputs: Tensor) -> Tensor:
    parts = (_matmul(left.T, right.T) for left, right in zip(_blocks(gradient), _blocks(inputs), strict=True))
    total = next(parts)
    for part in parts:
        total += part
    return total


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    for block in tensor.reshape(-1, tensor.shape[-1]).split(_MOST_ROWS):
        step = min(_ROW_STEP, 1 << (len(block) - 1).bit_length())
        missing = -len(block) % step
        yield torch.cat([block, block.new_zeros(missing, block.shape[1])]) if missing else block.contiguous()


def _matmul(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # torch's public functions reach oneDNN only for lower precisions, so its operator is called by name.
    output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return output
