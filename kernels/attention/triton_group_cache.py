"""The group cache for a GPU: two launches a layer, whose arguments stay the same from token to token.

A few queries would leave most of the chip idle, so the keys are cut into parts. One kernel attends to each part, with
all of a group's queries at once where the part is of its prompt. Another weighs the parts, and adds the newest token.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby

import torch
import triton
import triton.language as tl
from torch import Tensor

from filterloop.kernels.attention.group_cache import GroupCache

_PROGRAMS_WANTED = 128
_MOST_PARTS = 32
"""A prompt is cut into at most this many parts, and so are a row's own keys."""
_FEWEST_KEYS_IN_A_PART = 128
_MOST_QUERIES_IN_A_TILE = 64


class TritonGroupCache(GroupCache):
    def __init__(self, prompts: Sequence[Tensor], prompt_lengths: list[int], owners: list[int], room: int) -> None:
        super().__init__(prompts, prompt_lengths, owners, room)
        self._length = torch.zeros(1, dtype=torch.int32, device=prompts[0].device)
        self._tiles: dict[int, Tensor] = {}

    def keep(self, rows: list[int]) -> None:
        super().keep(rows)
        self._tiles = {}

    def advance(self) -> None:
        super().advance()
        self._length += 1

    def _tiles_for(self, repeats: int) -> tuple[Tensor, int]:
        """Return a table of (first row, rows, first key, keys) for each tile, and the number of queries in a tile."""
        queries = max(_MOST_QUERIES_IN_A_TILE if repeats > 2 else 16, triton.next_power_of_2(repeats))
        if repeats not in self._tiles:
            starts, tiles = [0, *accumulate(self.prompt_lengths)], []
            for owner, members in groupby(range(len(self.owners)), self.owners.__getitem__):
                rows, size = list(members), queries // repeats
                keys = (starts[owner], self.prompt_lengths[owner])
                tiles += [(first, min(size, rows[-1] + 1 - first), *keys) for first in rows[::size]]
            self._tiles[repeats] = torch.tensor(tiles, dtype=torch.int32).to(self._length.device, non_blocking=True)
        return self._tiles[repeats], queries

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        (rows, heads, width), key_heads = query.shape, key.shape[1]
        tiles, queries = self._tiles_for(heads // key_heads)
        prompt_parts = _parts(len(tiles) * key_heads, max(self.prompt_lengths))
        own_parts = _parts(rows * key_heads, self.room)
        parts = prompt_parts + own_parts
        outputs = query.new_empty(rows, heads, parts, width, dtype=torch.float32)
        sums = query.new_empty(rows, heads, parts, dtype=torch.float32)
        shared = (query, *self.own[layer], self._length, outputs, sums, scale, self.room)
        shape = {
            "HEADS": heads,
            "KEY_HEADS": key_heads,
            "WIDTH": width,
            "BLOCK": max(16, triton.next_power_of_2(width)),
        }
        keys_at_once = 64 if width * query.element_size() <= 256 else 16
        _attend_to_parts[(len(tiles) * prompt_parts + rows * own_parts, key_heads)](
            *shared,
            *self.prompts[layer],
            tiles,
            len(tiles),
            prompt_parts,
            own_parts,
            QUERIES=queries,
            KEYS=keys_at_once,
            num_stages=2,
            **shape,
        )
        output = torch.empty_like(query)
        _weigh_parts[(rows, heads)](*shared, key, value, output, parts, PARTS=2 * _MOST_PARTS, **shape)
        return output


def _parts(programs: int, keys: int) -> int:
    return int(min(_MOST_PARTS, triton.cdiv(_PROGRAMS_WANTED, programs), triton.cdiv(keys, _FEWEST_KEYS_IN_A_PART)))


@triton.jit(do_not_specialize=["room", "tile_count", "prompt_parts", "own_parts"])
def _attend_to_parts(
    query: tl.tensor,
    own_keys: tl.tensor,
    own_values: tl.tensor,
    own_length: tl.tensor,
    outputs: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    room: tl.tensor,
    prompt_keys: tl.tensor,
    prompt_values: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    prompt_parts: tl.tensor,
    own_parts: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    program, key_head = tl.program_id(0), tl.program_id(1)
    if program < tile_count * prompt_parts:
        tile = tiles + 4 * (program // prompt_parts)
        first_row, rows, first_key, length = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
        part, part_length = program % prompt_parts, tl.cdiv(length, prompt_parts)
        slot, keys, values = part, prompt_keys, prompt_values
    else:
        own_program = program - tile_count * prompt_parts
        first_row, rows, length = own_program // own_parts, tl.full((), 1, tl.int32), tl.load(own_length)
        first_key = first_row * room
        part, part_length = own_program % own_parts, tl.cdiv(length, own_parts)
        slot, keys, values = prompt_parts + part, own_keys, own_values

    repeats: tl.constexpr = HEADS // KEY_HEADS
    members, along = tl.arange(0, QUERIES), tl.arange(0, BLOCK)
    heads = (first_row + members // repeats) * HEADS + key_head * repeats + members % repeats
    is_member, within = members < rows * repeats, (along < WIDTH)[None, :]
    queries = tl.load(query + heads[:, None] * WIDTH + along, is_member[:, None] & within, other=0.0)

    highest = tl.full((QUERIES,), float("-inf"), tl.float32)
    total, output = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, BLOCK), tl.float32)
    end = tl.minimum(length, (part + 1) * part_length)
    for start in range(part * part_length, end, KEYS):
        tokens = start + tl.arange(0, KEYS)
        places = ((first_key + tokens).to(tl.int64) * KEY_HEADS + key_head)[:, None] * WIDTH + along
        is_there = (tokens < end)[:, None] & within
        some_keys, some_values = (
            tl.load(keys + places, is_there, other=0.0),
            tl.load(values + places, is_there, other=0.0),
        )
        scores = tl.dot(queries, tl.trans(some_keys), input_precision="ieee") * scale
        scores = tl.where((tokens < end)[None, :], scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = total * rescale + tl.sum(weights, 1)
        output = output * rescale[:, None] + tl.dot(weights.to(some_values.dtype), some_values, input_precision="ieee")
        highest = higher

    # The total of a part that has keys is at least 1. An empty part keeps zeros, and minus infinity.
    total = tl.maximum(total, 1.0)
    slots = heads * (prompt_parts + own_parts) + slot
    tl.store(outputs + slots[:, None] * WIDTH + along, output / total[:, None], is_member[:, None] & within)
    tl.store(sums + slots, highest + tl.log(total), is_member)


@triton.jit(do_not_specialize=["room", "parts"])
def _weigh_parts(
    query: tl.tensor,
    own_keys: tl.tensor,
    own_values: tl.tensor,
    own_length: tl.tensor,
    outputs: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    room: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    repeats: tl.constexpr = HEADS // KEY_HEADS
    along, numbers = tl.arange(0, BLOCK), tl.arange(0, PARTS)
    within, key_head = along < WIDTH, head // repeats
    of_query, of_key = (row * HEADS + head) * WIDTH + along, (row * KEY_HEADS + key_head) * WIDTH + along
    new_key, new_value = tl.load(key + of_key, within, other=0.0), tl.load(value + of_key, within, other=0.0)
    score = tl.sum(tl.load(query + of_query, within, other=0.0).to(tl.float32) * new_key.to(tl.float32)) * scale

    slots, is_part = (row * HEADS + head) * parts + numbers, numbers < parts
    part_sums = tl.load(sums + slots, is_part, other=float("-inf"))
    part_outputs = tl.load(outputs + slots[:, None] * WIDTH + along, is_part[:, None] & within[None, :], other=0.0)
    highest = tl.maximum(tl.max(part_sums), score)
    weights, new_weight = tl.exp(part_sums - highest), tl.exp(score - highest)
    weighted = tl.sum(part_outputs * weights[:, None], 0) + new_weight * new_value.to(tl.float32)
    tl.store(output + of_query, weighted / (tl.sum(weights) + new_weight), within)

    if head % repeats == 0:
        place = ((row * room + tl.load(own_length)).to(tl.int64) * KEY_HEADS + key_head) * WIDTH + along
        tl.store(own_keys + place, new_key, within)
        tl.store(own_values + place, new_value, within)
