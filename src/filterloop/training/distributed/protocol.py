"""The protocol of a distributed strategy, and AdamW as every strategy runs it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from filterloop.config.training import TrainConfig
from filterloop.models.loading import Model

_FUSED_ON = ("cpu", "cuda")

Part = Literal["weight", "exp_avg", "exp_avg_sq", "step"]
"""The tensors that are kept for a weight: its value, and Adam's state under torch's names."""

Forward = Callable[..., Any]
"""A forward function takes and returns what the model does."""


class Shard(NamedTuple):
    """A contiguous slice of a flattened tensor. It may be the whole tensor, or empty."""

    values: Tensor
    start: int
    """The slice's offset in the flattened tensor."""
    shape: tuple[int, ...]
    """The shape of the whole tensor."""

    @classmethod
    def whole(cls, tensor: Tensor) -> "Shard":
        return cls(tensor, 0, tuple(tensor.shape))


class Strategy(Protocol):
    """A strategy takes a model in the host's memory and places it. Weights go by their names in that model."""

    is_sharded: bool
    """Whether the state is sharded. All ranks must then make every call, and every pass, in the same order."""
    shards_parameters: bool
    """Whether the parameters are sharded too. The model then runs only through `forward`."""
    forward: Forward

    def place_frozen(self, model: Model) -> Forward:
        """Place a second model, which is not trained, and return its forward function."""
        ...

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[object]:
        """Return the context for the forward and backward pass of a micro-batch."""
        ...

    def backward(self, loss: Tensor) -> None:
        """Gradients are summed over micro-batches and averaged over ranks."""
        ...

    def step(self, learning_rate: float) -> float:
        """Apply and clear the gradients. Return their norm before clipping; if that is not finite, nothing moves."""
        ...

    def working_weight(self, name: str) -> Tensor:
        """Return the gathered parameter on the device, in the dtype in which passes read it."""
        ...

    def read(self, name: str, part: Part) -> Tensor:
        """Return the gathered tensor, unrounded. A frozen weight has only its value."""
        ...

    def shard(self, name: str, part: Part) -> Shard:
        """Return what this rank holds of a trained weight's tensor. No other rank takes part."""
        ...

    def write(self, name: str, part: Part, full: Tensor) -> None: ...


def new_adam(weights: Iterable[Tensor] | list[dict[str, Any]], settings: TrainConfig, on: str) -> torch.optim.AdamW:
    """`on` is the type of the device that takes the steps."""
    return torch.optim.AdamW(weights, betas=settings.betas, weight_decay=settings.weight_decay, fused=on in _FUSED_ON)


def state_of(adam: torch.optim.AdamW, weight: Tensor) -> dict[str, Tensor]:
    """torch makes the state in the first step, but resuming has to fill it before."""
    state: dict[str, Tensor] = adam.state[weight]
    if not state:
        state["step"] = torch.zeros((), device=weight.device if adam.defaults["fused"] else "cpu")
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
    return state


def set_learning_rate(adam: torch.optim.AdamW, learning_rate: float) -> None:
    for group in adam.param_groups:
        group["lr"] = learning_rate
