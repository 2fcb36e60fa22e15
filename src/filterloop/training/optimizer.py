"""AdamW, with its state stored by parameter name as safetensors."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from filterloop.config.training import TrainConfig
from filterloop.files import replacing
from filterloop.records.stored import FORMAT_VERSION


class Optimizer:
    def __init__(self, weights: dict[str, torch.nn.Parameter], settings: TrainConfig) -> None:
        self._weights = weights
        self.updates = 0
        """Begun in this process."""
        self._max_grad_norm = settings.max_grad_norm or torch.inf
        self._adam = torch.optim.AdamW(
            weights.values(), betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )

    def step(self, learning_rate: float) -> float:
        """Apply and clear the gradients. Returns their norm before clipping; if that is not finite, nothing moves."""
        for weight in self._weights.values():
            # Skipping a backward pass must give what computing its zeros would: Adam's momentum still acts.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        norm = torch.nn.utils.clip_grad_norm_(self._weights.values(), self._max_grad_norm)
        if norm.isfinite():
            self._adam.param_groups[0]["lr"] = learning_rate
            self.updates += 1
            self._adam.step()
        self._adam.zero_grad()
        return float(norm)

    def save(self, path: Path) -> None:
        tensors = {
            f"{name}/{kind}": tensor
            for name, weight in self._weights.items()
            for kind, tensor in self._adam.state[weight].items()
        }
        _save(tensors, path)

    def load(self, path: Path) -> None:
        for key, tensor in load_file(path).items():
            name, _, kind = key.rpartition("/")
            # A fork may have frozen it since.
            if (weight := self._weights.get(name)) is not None:
                self._adam.state[weight][kind] = tensor.to(weight.device, copy=True)

    def save_weights(self, path: Path) -> None:
        _save({name: weight.data for name, weight in self._weights.items()}, path)

    def load_weights(self, path: Path) -> None:
        for name, tensor in load_file(path).items():
            self._weights[name].data.copy_(tensor)


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    with replacing(path) as temporary:
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(contiguous, temporary, metadata={"filterloop.format_version": str(FORMAT_VERSION)})
