"""The updates, and their state as it is stored: by weight name, whatever strategy holds them."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from filterloop import heartbeat
from filterloop.training.distributed.protocol import Part, Shard, Strategy
from filterloop.training.tensor_files import read_tensors

_ADAM: tuple[Part, ...] = ("step", "exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, strategy: Strategy, trained: Collection[str]) -> None:
        self._strategy = strategy
        self._stored = {name: (strategy, name) for name in trained}
        self.is_sharded = strategy.is_sharded
        self.updates = 0
        """The number of updates begun in this process."""

    def store_too(self, title: str, strategy: Strategy, trained: Collection[str]) -> None:
        """Save and load another model's weights and state with this one's. That model takes its own steps."""
        self._stored |= {f"{title}:{name}": (strategy, name) for name in trained}

    def step(self, learning_rate: float) -> float:
        """Apply and clear the gradients. Return their norm before clipping; if that is not finite, nothing moves."""
        self.updates += 1
        norm = self._strategy.step(learning_rate)
        if not math.isfinite(norm):
            self.updates -= 1
        return norm

    def state(self) -> dict[str, Tensor]:
        """Return Adam's state, gathered as by `gathered`."""
        return gathered({f"{key}/{part}": (*weight, part) for key, weight in self._stored.items() for part in _ADAM})

    def own_weights(self) -> dict[str, Shard]:
        """Return what this rank holds of the trained weights."""
        return {key: strategy.shard(name, "weight") for key, (strategy, name) in self._stored.items()}

    def own_state(self) -> dict[str, Shard]:
        """Return what this rank holds of Adam's state."""
        stored = self._stored.items()
        return {f"{key}/{part}": strategy.shard(name, part) for key, (strategy, name) in stored for part in _ADAM}

    def load(self, files: Sequence[Path]) -> None:
        for key, tensor in read_tensors(files):
            weight, _, part = key.rpartition("/")
            # A fork may have frozen it since.
            if weight in self._stored:
                strategy, name = self._stored[weight]
                strategy.write(name, cast(Part, part), tensor)

    def load_weights(self, files: Sequence[Path]) -> None:
        for key, tensor in read_tensors(files):
            strategy, name = self._stored[key]
            strategy.write(name, "weight", tensor)


def gathered(parts: Mapping[str, tuple[Strategy, str, Part]]) -> dict[str, Tensor]:
    """Return whole tensors. If they are sharded, all ranks must call this, and only rank 0 gets them, on the CPU."""
    tensors = {}
    for key, (strategy, name, part) in parts.items():
        heartbeat.beat()
        whole = strategy.read(name, part)
        if not strategy.is_sharded:
            tensors[key] = whole
        elif torch.distributed.get_rank() == 0:
            tensors[key] = whole.cpu()
    return tensors


def gathered_weights(strategy: Strategy, names: Collection[str]) -> dict[str, Tensor]:
    return gathered({name: (strategy, name, "weight") for name in names})
