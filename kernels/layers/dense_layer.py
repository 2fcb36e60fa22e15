"""A decoder layer of Llama's kind over a packed row, as one node of autograd with its backward pass written out.

As modules under torch's checkpointing, such a layer takes Python longer to launch than a GPU to compute.
Weights have the names that transformers gives them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear, silu

from filterloop.kernels.attention.shared_prompt import RowAttention

_Back = Callable[[Tensor], Tensor]

Pair = tuple[Tensor, Tensor]


class LayerSteps:
    """A layer's operations in plain torch. Subclasses have faster kernels for some.

    RMSNorm, RoPE and SwiGLU also return a backward function. It is called once at most, and may overwrite its input.
    """

    def matmul(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return linear(rows, weight, bias)

    def rows_gradient(self, gradient: Tensor, weight: Tensor, onto: Tensor | None) -> Tensor:
        """Return the gradient of a matmul's input, added in place to `onto` if that is given."""
        return gradient.mm(weight) if onto is None else onto.addmm_(gradient, weight)

    def weight_gradient(self, gradient: Tensor, rows: Tensor) -> Tensor:
        return gradient.t().mm(rows)

    def norm(self, states: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Callable[[Tensor], Pair]]:
        """Apply RMSNorm along the last axis."""
        exact, dtype = states.float(), states.dtype
        inverse = exact.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        unit = (exact * inverse).to(dtype)

        def back(gradient: Tensor) -> Pair:
            gradient = gradient.float()
            to_unit = gradient * weight
            to_unit.addcmul_(unit, (to_unit * unit).mean(-1, keepdim=True), value=-1)
            return to_unit.mul_(inverse).to(dtype), (gradient * unit).flatten(0, -2).sum(0)

        return weight * unit, back

    def rope(self, query: Tensor, key: Tensor, angles: Pair) -> tuple[Pair, Callable[[Tensor, Tensor], Pair]]:
        """Query and key are [tokens, heads, width]. The cosines and sines are [tokens, width], with equal halves."""
        cosines, sines = (part[:, None] for part in angles)

        def rotated(states: Tensor, direction: int) -> Tensor:
            first, second = states.chunk(2, -1)
            return (states * cosines).addcmul_(torch.cat([-second, first], -1), sines, value=direction).to(states.dtype)

        def back(to_query: Tensor, to_key: Tensor) -> Pair:
            return rotated(to_query, -1), rotated(to_key, -1)

        return (rotated(query, 1), rotated(key, 1)), back

    def swiglu(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Callable[[Tensor], Pair]]:
        def back(gradient: Tensor) -> Pair:
            to_up = silu(gate).mul_(gradient)
            return torch.ops.aten.silu_backward(gradient.mul_(up), gate), to_up

        return silu(gate).mul_(up), back


@dataclass(frozen=True)
class LayerCall:
    steps: LayerSteps
    attention: RowAttention
    scale: float
    angles: Pair
    """RoPE's cosines and sines, each [tokens, head width]."""
    epsilon: float
    dtype: torch.dtype
    """The dtype of the matmuls. The hidden states keep their own."""
    recomputes: bool
    """Whether only the states and attention's results are kept for the backward pass."""
    unread: int
    """This many first tokens serve only as keys and values, and their hidden states pass through unchanged."""


def dense_layer(states: Tensor, weights: Mapping[str, Tensor], call: LayerCall) -> Tensor:
    """States are [1, tokens, width]."""
    output: Tensor = _DenseLayer.apply(call, tuple(weights), states.contiguous(), *weights.values())
    return output


class _DenseLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: LayerCall, names: tuple[str, ...], row: Tensor, *weights: Tensor) -> Tensor:
        states, layer = row[0], _Layer(call, names, weights)
        inputs, back_from_attention = layer.before_attention(states)
        attended, sums = call.attention.forward(inputs, call.scale)
        halfway, gated, back_to_attention = layer.after_attention(states[call.unread :], attended[call.unread :])
        output = row.clone() if call.unread else torch.empty_like(row)
        torch.add(halfway, layer.matmul("mlp.down_proj", gated), out=output[0, call.unread :])
        ctx.save_for_backward(states, attended, sums, *weights)
        ctx.call, ctx.names = call, names
        ctx.kept = None if call.recomputes else (layer, back_to_attention, (inputs, back_from_attention))
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call, (states, attended, sums, *weights) = ctx.call, ctx.saved_tensors
        # A second backward pass finds nothing kept, and computes it again.
        layer, back_to_attention, before = ctx.kept or (_Layer(call, ctx.names, tuple(weights)), None, None)
        ctx.kept = None
        if back_to_attention is None:
            back_to_attention = layer.after_attention(states[call.unread :], attended[call.unread :])[2]
        to_states, to_attended = back_to_attention(gradient[0, call.unread :])
        del back_to_attention
        if call.unread:
            to_states = torch.cat([gradient[0, : call.unread], to_states])
            to_attended = torch.cat([torch.zeros_like(attended[: call.unread]), to_attended])
        inputs, back_from_attention = before or layer.before_attention(states)
        to_states += back_from_attention(*call.attention.backward(to_attended, inputs, attended, sums, call.scale))
        return None, None, to_states[None], *map(layer.gradients.get, ctx.names)


class _Layer:
    def __init__(self, call: LayerCall, names: tuple[str, ...], weights: tuple[Tensor, ...]) -> None:
        self._call = call
        self._steps = call.steps
        self._weights = {
            name: weight if name.endswith("norm.weight") else weight.to(call.dtype)
            for name, weight in zip(names, weights, strict=True)
        }
        self.gradients: dict[str, Tensor] = {}
        """The weights' gradients, which the backward functions fill in."""

    def before_attention(self, states: Tensor) -> tuple[tuple[Tensor, ...], Callable[..., Tensor]]:
        """Return query, key and value, and their backward function."""
        normed, back_to_states = self._norm("input_layernorm", states)
        by_head = (len(states), -1, self._call.angles[0].shape[1])
        query, key, value = (self.matmul(f"self_attn.{part}_proj", normed).view(by_head) for part in "qkv")
        query, back_to_query = self._norm("self_attn.q_norm", query)
        key, back_to_key = self._norm("self_attn.k_norm", key)
        rotated, rope_back = self._steps.rope(query, key, self._call.angles)

        def back(to_query: Tensor, to_key: Tensor, to_value: Tensor) -> Tensor:
            to_query, to_key = rope_back(to_query, to_key)
            to_normed = self._matmul_back("self_attn.q_proj", normed, back_to_query(to_query).flatten(1))
            self._matmul_back("self_attn.k_proj", normed, back_to_key(to_key).flatten(1), to_normed)
            return back_to_states(self._matmul_back("self_attn.v_proj", normed, to_value.flatten(1), to_normed))

        return (*rotated, value), back

    def after_attention(self, states: Tensor, attended: Tensor) -> tuple[Tensor, Tensor, Callable[[Tensor], Pair]]:
        """Stop before the last matmul, whose result the backward pass does not need. `back` covers that matmul too."""
        rows = attended.flatten(1)
        halfway = states + self.matmul("self_attn.o_proj", rows)
        normed, back_to_halfway = self._norm("post_attention_layernorm", halfway)
        gated, swiglu_back = self._steps.swiglu(*(self.matmul(f"mlp.{part}_proj", normed) for part in ("gate", "up")))

        def back(gradient: Tensor) -> Pair:
            to_gate, to_up = swiglu_back(self._matmul_back("mlp.down_proj", gated, gradient.to(gated.dtype)))
            to_normed = self._matmul_back("mlp.gate_proj", normed, to_gate)
            to_halfway = back_to_halfway(self._matmul_back("mlp.up_proj", normed, to_up, to_normed)).add_(gradient)
            return to_halfway, self._matmul_back("self_attn.o_proj", rows, to_halfway.to(rows.dtype)).view_as(attended)

        return halfway, gated, back

    def matmul(self, name: str, rows: Tensor) -> Tensor:
        return self._steps.matmul(rows, self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))

    def _matmul_back(self, name: str, rows: Tensor, gradient: Tensor, onto: Tensor | None = None) -> Tensor:
        self.gradients[f"{name}.weight"] = self._steps.weight_gradient(gradient, rows)
        if f"{name}.bias" in self._weights:
            self.gradients[f"{name}.bias"] = gradient.sum(0)
        return self._steps.rows_gradient(gradient, self._weights[f"{name}.weight"], onto)

    def _norm(self, name: str, states: Tensor) -> tuple[Tensor, _Back]:
        """Only some families have norms for queries and keys."""
        if (weight := self._weights.get(f"{name}.weight")) is None:
            return states, lambda gradient: gradient
        normed, norm_back = self._steps.norm(states, weight, self._call.epsilon)

        def back(gradient: Tensor) -> Tensor:
            to_states, self.gradients[f"{name}.weight"] = norm_back(gradient)
            return to_states

        return normed.to(self._call.dtype), back
