"""The KV cache of a batch that is being decoded. It holds each prompt once, and each completion's own tokens."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from filterloop.kernels.attention.spans import Spans, attend, join


class GroupCache:
    def __init__(self, prompts: Sequence[Tensor], prompt_lengths: list[int], owners: list[int], room: int) -> None:
        """`prompts` has a tensor [2, tokens, key heads, width] for each layer. `owners` must be sorted."""
        self.prompts = prompts
        self.prompt_lengths = prompt_lengths
        self.owners = owners
        """The index of each row's prompt."""
        self.room = room
        self.own = [layer.new_empty(2, len(owners), room, *layer.shape[2:]) for layer in prompts]
        self.length = 0

    def keep(self, rows: list[int]) -> None:
        self.owners = [self.owners[row] for row in rows]
        kept = torch.tensor(rows, device=self.own[0].device)
        for index, layer in enumerate(self.own):
            self.own[index] = layer[:, kept]

    def grow(self, room: int) -> None:
        for index, layer in enumerate(self.own):
            self.own[index] = pad(layer, (0, 0, 0, 0, 0, room - self.room))
        self.room = room

    def advance(self) -> None:
        """Move on to the next token. Call this when every layer has attended."""
        self.length += 1

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Store each row's new key and value [rows, key heads, width], and attend with query [rows, heads, width]."""
        own = self.own[layer][:, :, : self.length + 1]
        own[0, :, -1], own[1, :, -1] = key, value
        # The heads that share a key head count as further queries of it, so that it is read once for all of them.
        by_key_head = query.unflatten(1, (key.shape[1], -1))
        rows, repeats = len(query), by_key_head.shape[2]
        scores = (by_key_head @ own[0].permute(0, 2, 3, 1)).float() * scale
        output = scores.softmax(-1).to(query.dtype) @ own[1].transpose(1, 2)
        on_own = output.transpose(1, 2).flatten(0, 1), scores.logsumexp(-1).transpose(0, 1).flatten(1)

        counts = Counter(self.owners)
        queries = [counts[owner] * repeats for owner in range(len(self.prompt_lengths))]
        spans = Spans(queries, self.prompt_lengths, False, query.device)
        keys, values = self.prompts[layer]
        on_prompt = attend(by_key_head.transpose(1, 2).flatten(0, 1), keys, values, spans, scale)
        joined, _ = join(on_own, on_prompt)
        return joined.reshape(rows, repeats, *key.shape[1:]).transpose(1, 2).flatten(1, 2)
