"""Attention over a row in which each group's prompt stands once.

The row holds every group's prefix (the prompt without its last token), and then one branch per completion (that last
token, and the completion without its own last). So each branch position predicts exactly one completion token.

    tokens      p0 p1 | q0 || p2 a0 a1 | p2 b0 | q1 c0
    positions    0  1 |  0 ||  2  3  4 |  2  3 |  1  2
    labels             ...    a0 a1 a2 | b0 b1 | c0 c1

One causal call lets every prefix and branch see itself, and a second lets a group's branches see its prefix. Neither
has a mask, and no call holds a branch's queries with another branch's keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from filterloop.kernels.torch_span_attention import Spans, attend, attend_backward, join

Tokens = Sequence[int]
TokenGroup = tuple[Tokens, Sequence[Tokens]]
"""A prompt and its completions."""


@dataclass(frozen=True)
class Run:
    group: int
    places: range
    """Counted along the group's prompt, and on into a completion."""


class PackedRow:
    def __init__(self, groups: Sequence[TokenGroup], device: torch.device) -> None:
        prefixes = [Run(number, range(len(prompt) - 1)) for number, (prompt, _) in enumerate(groups)]
        self.tokens = [token for prompt, _ in groups for token in prompt[:-1]]
        self.prefix_tokens = len(self.tokens)
        self.labels: list[int] = []
        self.runs = list(prefixes)
        for number, (prompt, completions) in enumerate(groups):
            for completion in completions:
                self.tokens += [prompt[-1], *completion[:-1]]
                self.labels += completion
                self.runs.append(Run(number, range(len(prompt) - 1, len(prompt) - 1 + len(completion))))
        lengths = [len(run.places) for run in self.runs if run.places]
        self.on_itself = Spans(lengths, lengths, True, device)
        branches = [sum(map(len, completions)) for _, completions in groups]
        self.on_prefix = Spans(branches, [len(run.places) for run in prefixes], False, device)


def shared_prompt_attention(query: Tensor, key: Tensor, value: Tensor, row: PackedRow, scale: float | None) -> Tensor:
    """Query [tokens, heads, width], key and value [tokens, key heads, width]; returns [tokens, heads, width]."""
    output: Tensor = _SharedPromptAttention.apply(query, key, value, row, scale)
    return output


class _SharedPromptAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, row: PackedRow, scale: float | None) -> Tensor:
        output, sums = attend(query, key, value, row.on_itself, scale)
        if cut := row.prefix_tokens:
            on_prefix = attend(query[cut:], key[:cut], value[:cut], row.on_prefix, scale)
            output[cut:], sums[:, cut:] = join((output[cut:], sums[:, cut:]), on_prefix)
        ctx.save_for_backward(query, key, value, output, sums)
        ctx.row, ctx.scale = row, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, sums = ctx.saved_tensors
        gradient = gradient.contiguous()
        gradients = attend_backward(gradient, (query, key, value), output, sums, ctx.row.on_itself, ctx.scale)
        if cut := ctx.row.prefix_tokens:
            inputs = (query[cut:], key[:cut], value[:cut])
            shares = attend_backward(gradient[cut:], inputs, output[cut:], sums[:, cut:], ctx.row.on_prefix, ctx.scale)
            for whole, share in zip((gradients[0][cut:], gradients[1][:cut], gradients[2][:cut]), shares, strict=True):
                whole += share
        return *gradients, None, None
