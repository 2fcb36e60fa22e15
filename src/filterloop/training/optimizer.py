"""The updates, and their state as it is stored: whole tensors by weight name, whatever strategy holds them."""

import math
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import cast

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from filterloop import heartbeat
from filterloop.files import replacing
from filterloop.records.stored import FORMAT_VERSION
from filterloop.training.strategies.protocol import Part, Strategy

_ADAM: tuple[Part, ...] = ("step", "exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, strategy: Strategy, trained: Collection[str]) -> None:
        self._strategy = strategy
        self._trained = trained
        self.updates = 0
        """Begun in this process."""

    def step(self, learning_rate: float) -> float:
        """Apply and clear the gradients. Returns their norm before clipping; if that is not finite, nothing moves."""
        self.updates += 1
        norm = self._strategy.step(learning_rate)
        if not math.isfinite(norm):
            self.updates -= 1
        return norm

    def state(self) -> dict[str, Tensor]:
        """Adam's. See `gathered`."""
        parts = {f"{name}/{part}": (name, part) for name in self._trained for part in _ADAM}
        return dict(zip(parts, gathered(self._strategy, parts.values()), strict=False))

    def weights(self) -> dict[str, Tensor]:
        """See `gathered`."""
        return gathered_weights(self._strategy, self._trained)

    def load(self, path: Path) -> None:
        for key, tensor in _read(path):
            name, _, part = key.rpartition("/")
            # A fork may have frozen it since.
            if name in self._trained:
                self._strategy.write(name, cast(Part, part), tensor)

    def load_weights(self, path: Path) -> None:
        for name, tensor in _read(path):
            self._strategy.write(name, "weight", tensor)


def gathered(strategy: Strategy, parts: Iterable[tuple[str, Part]]) -> list[Tensor]:
    """If the strategy is sharded, all ranks must call it, and only the first gets anything, in the host's memory."""
    tensors = []
    for name, part in parts:
        heartbeat.beat()
        whole = strategy.read(name, part)
        if not strategy.is_sharded:
            tensors.append(whole)
        elif torch.distributed.get_rank() == 0:
            tensors.append(whole.cpu())
    return tensors


def gathered_weights(strategy: Strategy, names: Collection[str]) -> dict[str, Tensor]:
    return dict(zip(names, gathered(strategy, ((name, "weight") for name in names)), strict=False))


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    with replacing(path) as temporary:
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(contiguous, temporary, metadata={"filterloop.format_version": str(FORMAT_VERSION)})


def _read(path: Path) -> Iterable[tuple[str, Tensor]]:
    """One at a time, since every rank of a host reads them all."""
    with safe_open(path, "pt") as file:
        for key in sorted(file.keys()):
            heartbeat.beat()
            yield key, file.get_tensor(key)
