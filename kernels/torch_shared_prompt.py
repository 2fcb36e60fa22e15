"""Attention over a row in which each group's prompt stands once.

A group is laid out as its prefix (the prompt without its last token) and then one branch per completion (that last
token, and the completion without its own last). So each branch position predicts exactly one completion token.

    tokens      p0 p1 | p2 a0 a1 | p2 b0
    positions    0  1 |  2  3  4 |  2  3
    labels       -  - | a0 a1 a2 | b0 b1

A prefix attends to itself. A branch attends to its prefix and to itself, never to another branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

NO_LABEL = -100

Tokens = Sequence[int]
TokenGroup = tuple[Tokens, Sequence[Tokens]]
"""A prompt and its completions."""


@dataclass(frozen=True)
class PackedRow:
    tokens: list[int]
    positions: list[int]
    labels: list[int]
    layout: list[list[int]]
    """For each group, the length of its prefix and then of each branch."""


def pack(groups: Sequence[TokenGroup]) -> PackedRow:
    row = PackedRow([], [], [], [])
    for prompt, completions in groups:
        prefix = len(prompt) - 1
        row.tokens.extend(prompt[:prefix])
        row.positions.extend(range(prefix))
        row.labels.extend([NO_LABEL] * prefix)
        for completion in completions:
            row.tokens.extend([prompt[-1], *completion[:-1]])
            row.positions.extend(range(prefix, prefix + len(completion)))
            row.labels.extend(completion)
        row.layout.append([prefix, *map(len, completions)])
    return row


def shared_prompt_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: Sequence[Sequence[int]], scale: float | None
) -> Tensor:
    """Query [tokens, heads, width], key and value [tokens, key heads, width]; returns [tokens, heads, width]."""
    repeats = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    # One split for all groups: the backward pass of each separate slice would allocate a whole row.
    lengths = [length for group in layout for length in group]
    queries, keys, values = (tensor.split(lengths) for tensor in (query, key, value))
    outputs: list[Tensor] = []
    for group in layout:
        pieces = slice(len(outputs), len(outputs) + len(group))
        outputs += _attend_group(queries[pieces], keys[pieces], values[pieces], scale)
    return torch.cat(outputs)


def _attend_group(
    queries: Sequence[Tensor], keys: Sequence[Tensor], values: Sequence[Tensor], scale: float | None
) -> list[Tensor]:
    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        by_head = (query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
        return scaled_dot_product_attention(*by_head, attn_mask=mask, is_causal=mask is None, scale=scale).transpose(
            1, 2
        )

    def after_prefix(pieces: Sequence[Tensor]) -> Tensor:
        branches = pad_sequence(list(pieces[1:]), batch_first=True)
        return torch.cat([pieces[0].expand(len(branches), -1, -1, -1), branches], dim=1)

    prefix = len(queries[0])
    on_prefix = attend(queries[0][None], keys[0][None], values[0][None], None)[0] if prefix else values[0]
    # Padding sits to the right of every real token, so the causal mask already hides it.
    branches = pad_sequence(list(queries[1:]), batch_first=True)
    longest = branches.shape[1]
    mask = torch.ones(longest, prefix + longest, dtype=torch.bool, device=branches.device).tril(prefix)
    on_branches = attend(branches, after_prefix(keys), after_prefix(values), mask)
    return [on_prefix, *(output[: len(query)] for output, query in zip(on_branches.unbind(), queries[1:], strict=True))]
