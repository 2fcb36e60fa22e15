"""Attention over a row in which each group's prompt stands once.

The row holds every group's prefix (the prompt without its last token), and then one branch per completion (that last
token, and the completion without its own last). So each branch position predicts exactly one completion token.

    tokens      p0 p1 | q0 || p2 a0 a1 | p2 b0 | q1 c0
    positions    0  1 |  0 ||  2  3  4 |  2  3 |  1  2
    labels             ...    a0 a1 a2 | b0 b1 | c0 c1

A token sees its own run up to itself, and in a branch also its group's prefix. No mask is ever built for that.
A model's output is read only in the branches, and need not be right in the prefixes.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor

from filterloop.kernels.attention.spans import Spans, attend, attend_backward, join

Tokens = Sequence[int]
TokenGroup = tuple[Tokens, Sequence[Tokens]]
"""A group is a prompt and its completions."""
Results = tuple[Tensor, ...]
_Compute = Callable[[], Results]

_obtain: ContextVar[Callable[[_Compute], Results] | None] = ContextVar("obtain", default=None)


@dataclass(frozen=True)
class Run:
    group: int
    places: range
    """The run's token indices, counted along the group's prompt and on into a completion."""


class RowAttention(Protocol):
    """Attention over a packed row. The inputs are query, key and value; `sums` is the softmax's logsumexp."""

    def forward(self, inputs: tuple[Tensor, ...], scale: float) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, gradient: Tensor, inputs: tuple[Tensor, ...], output: Tensor, sums: Tensor, scale: float
    ) -> tuple[Tensor, ...]: ...


Backend = Callable[[list[int], list[list[int]], torch.device], RowAttention]
"""An attention backend is built from the lengths of each group's prefix and branches."""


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
        self._lengths = [len(run.places) for run in prefixes], [list(map(len, own)) for _, own in groups]
        self._device = device
        self._prepared: dict[Backend, RowAttention] = {}

    def attention(self, backend: Backend) -> RowAttention:
        """Return the backend's attention for this row. It is prepared once for all layers."""
        if backend not in self._prepared:
            self._prepared[backend] = backend(*self._lengths, self._device)
        return self._prepared[backend]

    def fastest_attention(self, dtype: torch.dtype, heads: int, key_heads: int, width: int) -> RowAttention:
        return self.attention(_fastest(self._device, dtype, heads, key_heads, width))


class TwoCalls:
    """One causal call lets every prefix and branch see itself, and a second lets a group's branches see its prefix."""

    def __init__(self, prefixes: list[int], branches: list[list[int]], device: torch.device) -> None:
        lengths = [length for part in (prefixes, *branches) for length in part if length]
        self._on_itself = Spans(lengths, lengths, True, device)
        self._on_prefix = Spans([sum(group) for group in branches], prefixes, False, device)
        self._prefix_tokens = sum(prefixes)

    def forward(self, inputs: tuple[Tensor, ...], scale: float) -> tuple[Tensor, Tensor]:
        query, key, value = inputs
        output, sums = attend(query, key, value, self._on_itself, scale)
        if cut := self._prefix_tokens:
            on_prefix = attend(query[cut:], key[:cut], value[:cut], self._on_prefix, scale)
            output[cut:], sums[:, cut:] = join((output[cut:], sums[:, cut:]), on_prefix)
        return output, sums

    def backward(
        self, gradient: Tensor, inputs: tuple[Tensor, ...], output: Tensor, sums: Tensor, scale: float
    ) -> tuple[Tensor, ...]:
        gradients = attend_backward(gradient, inputs, output, sums, self._on_itself, scale)
        if cut := self._prefix_tokens:

            def involved(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
                return query[cut:], key[:cut], value[:cut]

            results = output[cut:], sums[:, cut:]
            shares = attend_backward(gradient[cut:], involved(*inputs), *results, self._on_prefix, scale)
            for whole, share in zip(involved(*gradients), shares, strict=True):
                whole += share
        return gradients


def shared_prompt_attention(
    query: Tensor, key: Tensor, value: Tensor, row: PackedRow, scale: float, backend: Backend | None = None
) -> Tensor:
    """The query and the result are [tokens, heads, width]. Key and value are [tokens, key heads, width]."""
    attention = (
        row.attention(backend) if backend else row.fastest_attention(query.dtype, query.shape[1], *key.shape[1:])
    )
    output: Tensor = _SharedPromptAttention.apply(query, key, value, attention, scale)
    return output


@cache
def _fastest(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int) -> Backend:
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    if is_hopper and dtype == torch.bfloat16 and width <= 128 and find_spec("triton"):
        from filterloop.kernels.attention.triton_shared_prompt import TritonAttention

        # It is compiled for this shape by whichever Triton is installed, and no other check looks at gradients.
        if agrees_with_two_calls(TritonAttention, device, dtype, heads, key_heads, width):
            return TritonAttention
        warnings.warn("The Triton attention kernel gives other results than torch's, and is not used.", stacklevel=1)
    return TwoCalls


def agrees_with_two_calls(
    backend: Backend, device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, width: int
) -> bool:
    """Whether a backend's output and gradients match those of `TwoCalls`, on a row that spans several tiles."""
    prefixes, branches, scale = [200, 3], [[150, 1, 20], [10]], width**-0.5
    tokens, generator = sum(prefixes) + sum(map(sum, branches)), torch.Generator().manual_seed(0)
    gradient, *inputs = (
        torch.randn(tokens, count, width, generator=generator).to(device, dtype)
        for count in (heads, heads, key_heads, key_heads)
    )

    def results(attention: RowAttention) -> Iterator[Tensor]:
        output, sums = attention.forward(tuple(inputs), scale)
        return map(Tensor.float, (output, *attention.backward(gradient, tuple(inputs), output, sums, scale)))

    pairs = zip(*(results(one(prefixes, branches, device)) for one in (backend, TwoCalls)), strict=True)
    return all((found - expected).norm() < 0.02 * expected.norm() for found, expected in pairs)


class _SharedPromptAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, attention: RowAttention, scale: float) -> Tensor:
        output, sums = kept(lambda: attention.forward((query, key, value), scale))
        ctx.save_for_backward(query, key, value, output, sums)
        ctx.attention, ctx.scale = attention, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, sums = ctx.saved_tensors
        return *ctx.attention.backward(gradient.contiguous(), tuple(inputs), output, sums, ctx.scale), None, None


def kept(compute: _Compute) -> Results:
    """Return `compute()`. Gradient checkpointing keeps these results, which are small and slow to recompute."""
    obtain = _obtain.get()
    return obtain(compute) if obtain else compute()


def checkpoint_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Return the contexts in which `kept` records and replays. This is the `context_fn` of torch's `checkpoint`."""
    results: list[Results] = []

    def record(compute: _Compute) -> Results:
        found = compute()
        results.append(tuple(tensor.detach() for tensor in found))
        return found

    return _obtaining(record), _obtaining(lambda compute: results.pop(0))


@contextmanager
def _obtaining(obtain: Callable[[_Compute], Results]) -> Iterator[None]:
    before = _obtain.set(obtain)
    try:
        yield
    finally:
        _obtain.reset(before)
