"""Attention over a packed row in one launch forward and two backward, with tiles sized for Hopper GPUs.

A group's prefix is one segment of the row, and all its branches are another. Segments are cut into tiles, so short
branches share a tile, and read their prefix together. Scores and the logsumexp are in base 2.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from math import log
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_LN_2 = tl.constexpr(log(2))


@dataclass(frozen=True)
class Tiling:
    tile: int
    """The number of tokens that one program owns. It is a multiple of `stride`."""
    stride: int
    """The number of other tokens that a program loads at once."""
    warps: int
    stages: int


FORWARD = Tiling(64, 64, 4, 3)
QUERY_GRADIENT = Tiling(128, 64, 8, 4)
KEY_GRADIENT = Tiling(64, 32, 4, 3)


class TritonAttention:
    def __init__(self, prefixes: list[int], branches: list[list[int]], device: torch.device) -> None:
        """`prefixes` and `branches` hold the lengths for each group."""
        lengths = torch.tensor([*prefixes, *(length for group in branches for length in group)])
        ends = lengths.cumsum(0, dtype=torch.int32)
        runs = torch.stack([ends - lengths.int(), ends - 1]).repeat_interleave(lengths, 1)
        self._run_first, self._run_last = (bounds.to(device, copy=True) for bounds in runs)
        edges = [0, *accumulate([*prefixes, *map(sum, branches)])]
        segments = list(map(range, edges, edges[1:]))
        groups = list(zip(segments, segments[len(prefixes) :], strict=False))

        def table(tiles: Iterator[tuple[int, ...]]) -> Tensor:
            # The longest tiles go first, so that none is left to run alone at the end.
            by_work = sorted(tiles, key=lambda tile: sum(tile[2::2]) - sum(tile[3::2]))
            return torch.tensor(by_work, dtype=torch.int32, device=device)

        run_first, run_last = runs.tolist()
        self._forward_tiles = table(_query_tiles(groups, run_first, FORWARD.tile))
        self._query_tiles = table(_query_tiles(groups, run_first, QUERY_GRADIENT.tile))
        self._key_tiles = table(_key_tiles(groups, run_last, KEY_GRADIENT.tile))

    def forward(self, inputs: tuple[Tensor, ...], scale: float) -> tuple[Tensor, Tensor]:
        query, key, value = (tensor.contiguous() for tensor in inputs)
        output, sums = torch.empty_like(query), query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        _launch(_attend, FORWARD, self._forward_tiles, self._run_first, scale, query, key, value, output, sums)
        return output, sums

    def backward(
        self, gradient: Tensor, inputs: tuple[Tensor, ...], output: Tensor, sums: Tensor, scale: float
    ) -> tuple[Tensor, ...]:
        query, key, value = (tensor.contiguous() for tensor in inputs)
        to_query, *by_head = (torch.empty_like(query) for _ in inputs)
        # The first kernel fills in the last tensor, `means`.
        given = (scale, query, key, value, gradient, sums, torch.empty_like(sums))
        _launch(_query_gradient, QUERY_GRADIENT, self._query_tiles, self._run_first, *given, output, to_query)
        _launch(_key_gradients, KEY_GRADIENT, self._key_tiles, self._run_last, *given, *by_head)
        return to_query, *(shares.unflatten(1, (key.shape[1], -1)).sum(2) for shares in by_head)


def _cut(segment: range, size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, segment.stop)) for start in segment[::size])


def _query_tiles(groups: list[tuple[range, range]], run_first: list[int], size: int) -> Iterator[tuple[int, ...]]:
    """Yield each tile's bounds: its queries, the keys that all of them see, and the keys that only some see."""
    for prefix, branches in groups:
        for start, stop in _cut(prefix, size):
            yield start, stop, prefix.start, start, start, stop
        for start, stop in _cut(branches, size):
            yield start, stop, prefix.start, prefix.stop, run_first[start], stop


def _key_tiles(groups: list[tuple[range, range]], run_last: list[int], size: int) -> Iterator[tuple[int, ...]]:
    """Yield each tile's bounds: its keys, two runs of queries that see all of them, and the queries that see some."""
    for prefix, branches in groups:
        for start, stop in _cut(prefix, size):
            yield start, stop, stop, prefix.stop, branches.start, branches.stop, start, stop
        for start, stop in _cut(branches, size):
            yield start, stop, 0, 0, 0, 0, start, run_last[stop - 1] + 1


def _launch(kernel: Any, tiling: Tiling, tiles: Tensor, bounds: Tensor, scale: float, *tensors: Tensor) -> None:
    (tokens, heads, width), key_heads = tensors[0].shape, tensors[1].shape[1]
    shape = (heads, key_heads, width, max(16, triton.next_power_of_2(width)), tiling.tile, tiling.stride)
    kernel[(len(tiles) * heads,)](
        tiles, bounds, tokens, scale / log(2), *tensors, *shape, num_warps=tiling.warps, num_stages=tiling.stages
    )


@triton.jit
def _rows(
    states: tl.tensor, start: tl.tensor, stop: tl.tensor, LAYOUT: tl.constexpr, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to one head's states for `COUNT` tokens, and their mask. `LAYOUT` is (heads, width, block)."""
    rows, along = tl.arange(0, COUNT)[:, None], tl.arange(0, LAYOUT[2])[None, :]
    exist = rows < stop - start
    if LAYOUT[1] < LAYOUT[2]:
        exist &= along < LAYOUT[1]
    step: tl.constexpr = LAYOUT[0] * LAYOUT[1]
    return states + tl.cast(start, tl.int64) * step + (rows * step + along), exist


@triton.jit
def _load(states: tl.tensor, start: tl.tensor, stop: tl.tensor, LAYOUT: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    places, exist = _rows(states, start, stop, LAYOUT, COUNT)
    return tl.load(places, exist, other=0.0)


@triton.jit
def _store(states: tl.tensor, start: tl.tensor, stop: tl.tensor, LAYOUT: tl.constexpr, values: tl.tensor) -> None:
    places, exist = _rows(states, start, stop, LAYOUT, values.shape[0])
    tl.store(places, values, exist)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, onto: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, onto, input_precision="ieee")


@triton.jit
def _only_between(scores: tl.tensor, start: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Mask the scores outside each row's bounds. The columns are the tokens from `start` on."""
    columns = start + tl.arange(0, scores.shape[1])[None, :]
    return tl.where((columns >= first[:, None]) & (columns <= last[:, None]), scores, float("-inf"))


@triton.jit
def _keys_of_pass(
    tile: tl.tensor, run_first: tl.tensor, queries: tl.tensor, PASS: tl.constexpr, STRIDE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Pass 0 takes whole strides of the common keys and needs no mask, pass 1 their rest, and pass 2 the others."""
    start, stop = tl.load(tile + 2), tl.load(tile + 3)
    edge = stop - (stop - start) % STRIDE
    first, last = tl.zeros_like(queries), tl.zeros_like(queries) + stop - 1
    if PASS == 0:
        stop = edge
    elif PASS == 1:
        start = edge
    else:
        start, stop = tl.load(tile + 4), tl.load(tile + 5)
        first, last = tl.load(run_first + queries, queries < stop, other=0), queries
    return start, stop, first, last


@triton.jit(do_not_specialize=["tokens"])
def _attend(
    tiles: tl.tensor,
    run_first: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    sums: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    tile, head = tiles + 6 * (tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    start, stop, key_head = tl.load(tile), tl.load(tile + 1), head // (HEADS // KEY_HEADS)
    QUERIES: tl.constexpr = (HEADS, WIDTH, BLOCK)
    KEYS: tl.constexpr = (KEY_HEADS, WIDTH, BLOCK)
    own = start + tl.arange(0, TILE)
    queries = _load(query + head * WIDTH, start, stop, QUERIES, TILE)
    # The maximum starts finite, so that a stride in which a query sees nothing changes nothing.
    highest = tl.full((TILE,), -1e30, tl.float32)
    total, weighted = tl.zeros((TILE,), tl.float32), tl.zeros((TILE, BLOCK), tl.float32)
    for PASS in tl.static_range(3):
        begin, end, first, last = _keys_of_pass(tile, run_first, own, PASS, STRIDE)
        for place in range(begin, end, STRIDE):
            scores = _dot(queries, tl.trans(_load(key + key_head * WIDTH, place, end, KEYS, STRIDE)))
            if PASS > 0:
                scores = _only_between(scores, place, first, last)
            higher = tl.maximum(highest, tl.max(scores, 1) * scale)
            weights, rescale = tl.exp2(scores * scale - higher[:, None]), tl.exp2(highest - higher)
            total, highest = total * rescale + tl.sum(weights, 1), higher
            values = _load(value + key_head * WIDTH, place, end, KEYS, STRIDE)
            weighted = _dot(weights, values, weighted * rescale[:, None])
    _store(output + head * WIDTH, start, stop, QUERIES, weighted / total[:, None])
    tl.store(sums + head * tokens + own, highest + tl.log2(total), own < stop)


@triton.jit(do_not_specialize=["tokens"])
def _query_gradient(
    tiles: tl.tensor,
    run_first: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,
    means: tl.tensor,
    output: tl.tensor,
    to_query: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """This kernel also stores `means`: for each query, the weighted mean of its attention weights' gradient."""
    tile, head = tiles + 6 * (tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    start, stop, key_head = tl.load(tile), tl.load(tile + 1), head // (HEADS // KEY_HEADS)
    QUERIES: tl.constexpr = (HEADS, WIDTH, BLOCK)
    KEYS: tl.constexpr = (KEY_HEADS, WIDTH, BLOCK)
    own = start + tl.arange(0, TILE)
    queries = _load(query + head * WIDTH, start, stop, QUERIES, TILE)
    gradients = _load(gradient + head * WIDTH, start, stop, QUERIES, TILE)
    mean = tl.sum(_load(output + head * WIDTH, start, stop, QUERIES, TILE).to(tl.float32) * gradients, 1)
    tl.store(means + head * tokens + own, mean, own < stop)
    log_sum = tl.load(sums + head * tokens + own, own < stop, other=0.0)
    found = tl.zeros((TILE, BLOCK), tl.float32)
    for PASS in tl.static_range(3):
        begin, end, first, last = _keys_of_pass(tile, run_first, own, PASS, STRIDE)
        for place in range(begin, end, STRIDE):
            keys = _load(key + key_head * WIDTH, place, end, KEYS, STRIDE)
            scores = _dot(queries, tl.trans(keys))
            to_weights = _dot(gradients, tl.trans(_load(value + key_head * WIDTH, place, end, KEYS, STRIDE)))
            if PASS > 0:
                scores = _only_between(scores, place, first, last)
            found = _dot(tl.exp2(scores * scale - log_sum[:, None]) * (to_weights - mean[:, None]), keys, found)
    _store(to_query + head * WIDTH, start, stop, QUERIES, found * (scale * _LN_2))


@triton.jit(do_not_specialize=["tokens"])
def _key_gradients(
    tiles: tl.tensor,
    run_last: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,
    means: tl.tensor,
    to_key: tl.tensor,
    to_value: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """Compute one query head's part of the key and value gradients. With no atomic adds, it is deterministic."""
    tile, head = tiles + 8 * (tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    start, stop, key_head = tl.load(tile), tl.load(tile + 1), head // (HEADS // KEY_HEADS)
    QUERIES: tl.constexpr = (HEADS, WIDTH, BLOCK)
    KEYS: tl.constexpr = (KEY_HEADS, WIDTH, BLOCK)
    own = start + tl.arange(0, TILE)
    keys = _load(key + key_head * WIDTH, start, stop, KEYS, TILE)
    values = _load(value + key_head * WIDTH, start, stop, KEYS, TILE)
    last = tl.load(run_last + own, own < stop, other=0)
    to_keys, to_values = tl.zeros((TILE, BLOCK), tl.float32), tl.zeros((TILE, BLOCK), tl.float32)
    for PASS in tl.static_range(3):
        end = tl.load(tile + 2 * PASS + 3)
        for place in range(tl.load(tile + 2 * PASS + 2), end, STRIDE):
            # Queries past the end are zeros with zero gradients, and so add nothing.
            queries = _load(query + head * WIDTH, place, end, QUERIES, STRIDE)
            gradients = _load(gradient + head * WIDTH, place, end, QUERIES, STRIDE)
            theirs = place + tl.arange(0, STRIDE)
            log_sum = tl.load(sums + head * tokens + theirs, theirs < end, other=0.0)
            mean = tl.load(means + head * tokens + theirs, theirs < end, other=0.0)
            scores, to_weights = _dot(keys, tl.trans(queries)), _dot(values, tl.trans(gradients))
            if PASS == 2:
                scores = _only_between(scores, place, own, last)
            weights = tl.exp2(scores * scale - log_sum[None, :])
            to_values = _dot(weights, gradients, to_values)
            to_keys = _dot(weights * (to_weights - mean[None, :]), queries, to_keys)
    _store(to_key + head * WIDTH, start, stop, QUERIES, to_keys * (scale * _LN_2))
    _store(to_value + head * WIDTH, start, stop, QUERIES, to_values)
