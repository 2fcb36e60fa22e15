"""Attention between runs of tokens. It also returns each softmax's logsumexp, by which results can be joined.

Queries are [tokens, heads, width], keys and values [tokens, key heads, width], and `sums` [heads, tokens].
torch's public function hides the logsumexp, so its own kernels are called by name.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

_aten = torch.ops.aten
_EFFICIENT_ALIGNMENT = 32


@dataclass(frozen=True)
class Spans:
    """The lengths of runs that lie end to end. Each run of queries sees only the run of keys with the same number."""

    queries: list[int]
    keys: list[int]
    is_causal: bool
    device: torch.device

    @cached_property
    def flash_arguments(self) -> tuple[Tensor, Tensor, int, int, float, bool]:
        starts = [[0, *accumulate(lengths)] for lengths in (self.queries, self.keys)]
        queries, keys = torch.tensor(starts, dtype=torch.int32, device=self.device)
        return queries, keys, max(self.queries), max(self.keys), 0.0, self.is_causal

    def pairs(self) -> Iterator[tuple[slice, slice]]:
        """Yield the query and key slices of each run that has both queries and keys."""
        query_end = key_end = 0
        for queries, keys in zip(self.queries, self.keys, strict=True):
            query_end, key_end = query_end + queries, key_end + keys
            if queries and keys:
                yield slice(query_end - queries, query_end), slice(key_end - keys, key_end)


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float | None) -> tuple[Tensor, Tensor]:
    """Return the output and the logsumexp. A query without keys gets zeros, and minus infinity."""
    if _suits_flash(query):
        output, sums, *_ = _aten._flash_attention_forward(query, key, value, *spans.flash_arguments, False, scale=scale)
        return output, sums if all(spans.keys) else sums.masked_fill(sums.isposinf(), -torch.inf)
    output = torch.zeros_like(query, memory_format=torch.contiguous_format)
    sums = query.new_full((query.shape[1], len(query)), -torch.inf, dtype=torch.float32)
    for rows, columns in spans.pairs():
        inputs = _by_head(query.shape[1], query[rows], key[columns], value[columns])
        if query.is_cuda:
            found = _aten._scaled_dot_product_efficient_attention(*inputs, None, True, 0, spans.is_causal, scale=scale)
        else:
            found = _aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, spans.is_causal, scale=scale)
        output[rows], sums[:, rows] = found[0][0].transpose(0, 1), found[1][0, :, : rows.stop - rows.start]
    return output, sums


def attend_backward(
    gradient: Tensor, inputs: tuple[Tensor, ...], output: Tensor, sums: Tensor, spans: Spans, scale: float | None
) -> tuple[Tensor, ...]:
    """Return these spans' part of the query, key and value gradients. `output` and `sums` are over all keys."""
    query, key, value = inputs
    no_seed = torch.empty((), dtype=torch.int64)
    if _suits_flash(query):
        no_state = torch.empty(2, dtype=torch.uint64, device=query.device)
        arguments = (output, sums.contiguous(), *spans.flash_arguments, no_state, no_seed)
        return tuple(_aten._flash_attention_backward(gradient, *inputs, *arguments, scale=scale))
    gradients = tuple(map(torch.zeros_like, inputs))
    for rows, columns in spans.pairs():
        *given, result = _by_head(
            query.shape[1], gradient[rows], query[rows], key[columns], value[columns], output[rows]
        )
        if query.is_cuda:
            aligned = pad(sums[None, :, rows], (0, (rows.start - rows.stop) % _EFFICIENT_ALIGNMENT)).contiguous()
            wanted = [True, True, True, False]
            found = _aten._scaled_dot_product_efficient_attention_backward(
                *given, None, result, aligned, no_seed, no_seed, 0.0, wanted, spans.is_causal, scale=scale
            )
        else:
            found = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *given, result, sums[None, :, rows], 0.0, spans.is_causal, scale=scale
            )
        for whole, places, part in zip(gradients, (rows, columns, columns), found, strict=False):
            whole[places] = part[0].unflatten(0, (whole.shape[1], -1)).sum(1).transpose(0, 1)
    return gradients


def join(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the output and logsumexp over both sets of keys. The first set may not be empty."""
    (output, sums), (other_output, other_sums) = first, second
    share = (other_sums - sums).sigmoid().T[..., None]
    return output.float().lerp(other_output.float(), share).to(output.dtype), sums.logaddexp(other_sums)


def _suits_flash(query: Tensor) -> bool:
    is_half = query.dtype in (torch.bfloat16, torch.float16)
    return (
        query.is_cuda and is_half and query.shape[-1] <= 256 and torch.cuda.get_device_capability(query.device)[0] >= 8
    )


def _by_head(heads: int, *tensors: Tensor) -> list[Tensor]:
    """Reshape each tensor to [1, heads, tokens, width], repeating key heads as needed."""
    repeated = (t if t.shape[1] == heads else t.repeat_interleave(heads // t.shape[1], 1) for t in tensors)
    return [tensor.transpose(0, 1)[None] for tensor in repeated]
