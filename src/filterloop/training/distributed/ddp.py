"""DDP: every rank has all of the state, and only gradients are exchanged."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from filterloop.models.loading import Model
from filterloop.records.jobs import LearningJob
from filterloop.training.distributed.protocol import Forward, Part, Shard, new_adam, set_learning_rate, state_of


class Ddp:
    is_sharded = False
    shards_parameters = False

    def __init__(self, job: LearningJob, model: Model, device: torch.device) -> None:
        self._device = device
        self._model = model.to(device)
        self._weights: dict[str, Tensor] = dict(model.named_parameters())
        self._trained = [weight for weight in self._weights.values() if weight.requires_grad]
        self._max_grad_norm = job.config.train.max_grad_norm or torch.inf
        self.adam = new_adam(self._trained, job.config.train, device.type)
        self._exchanging: DistributedDataParallel | None = None
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            for weight in self._trained:
                # DDP turns a gradient that exists into a view of its bucket, and so no first pass allocates another.
                weight.grad = weight.new_zeros(()).expand_as(weight)
            # Experts that no token was routed to get no gradient, and ranks run different numbers of forward passes.
            self._exchanging = DistributedDataParallel(
                model,
                device_ids=None if device.type == "cpu" else [device],
                find_unused_parameters=True,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
            )
        self.forward: Forward = self._run

    def _run(self, **inputs: object) -> object:
        """DDP's own forward pass may wait for the other ranks, so it is used only when a backward pass follows."""
        return (self._exchanging if self._exchanging and torch.is_grad_enabled() else self._model)(**inputs)

    def place_frozen(self, model: Model) -> Forward:
        placed: Forward = model.to(self._device)
        return placed

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[object]:
        return self._exchanging.no_sync() if self._exchanging and not is_last else nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, learning_rate: float) -> float:
        for weight in self._trained:
            # Skipping a backward pass must give what computing its zeros would: Adam's momentum still acts.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        norm = torch.nn.utils.clip_grad_norm_(self._trained, self._max_grad_norm)
        if norm.isfinite():
            set_learning_rate(self.adam, learning_rate)
            self.adam.step()
        # The buckets stay in any case, and gradients that were dropped would be allocated again beside them.
        self.adam.zero_grad(set_to_none=self._exchanging is None)
        return float(norm)

    def working_weight(self, name: str) -> Tensor:
        return self.read(name, "weight")

    def read(self, name: str, part: Part) -> Tensor:
        weight = self._weights[name]
        return weight.data if part == "weight" else state_of(self.adam, weight)[part]

    def shard(self, name: str, part: Part) -> Shard:
        return Shard.whole(self.read(name, part))

    def write(self, name: str, part: Part, full: Tensor) -> None:
        self.read(name, part).copy_(full)
