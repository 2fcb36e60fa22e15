"""The updates, and their state as it is stored: whole tensors by weight name, whatever strategy holds them."""

import math
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import cast

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from filterloop import heartbeat
from filterloop.files import replacing
from filterloop.records.stored import FORMAT_VERSION
from filterloop.training.distributed.protocol import Part, Strategy

_ADAM: tuple[Part, ...] = ("step", "exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, strategy: Strategy, trained: Collection[str]) -> None:
        self._strategy = strategy
        self._stored = {name: (strategy, name) for name in trained}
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

    def weights(self) -> dict[str, Tensor]:
        """Return the trained weights, gathered as by `gathered`."""
        return gathered({key: (*weight, "weight") for key, weight in self._stored.items()})

    def load(self, path: Path) -> None:
        for key, tensor in _read(path):
            weight, _, part = key.rpartition("/")
            # A fork may have frozen it since.
            if weight in self._stored:
                strategy, name = self._stored[weight]
                strategy.write(name, cast(Part, part), tensor)

    def load_weights(self, path: Path) -> None:
        for key, tensor in _read(path):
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


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    with replacing(path) as temporary:
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(contiguous, temporary, metadata={"filterloop.format_version": str(FORMAT_VERSION)})


def _read(path: Path) -> Iterable[tuple[str, Tensor]]:
    """Yield one tensor at a time, since every rank of a host reads them all."""
    with safe_open(path, "pt") as file:
        for key in sorted(file.keys()):
            heartbeat.beat()
            yield key, file.get_tensor(key)
