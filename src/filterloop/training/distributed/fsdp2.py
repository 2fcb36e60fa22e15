"""FSDP2, by torch's `fully_shard`. Adam works on each rank's shard as plain tensors, and so can run on the host."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from filterloop.errors import StageFailed
from filterloop.models.loading import Model
from filterloop.records.jobs import LearningJob
from filterloop.training.distributed.protocol import Forward, Part, Shard, new_adam, set_learning_rate, state_of
from filterloop.training.distributed.units import decoder_layers


class Fsdp2:
    is_sharded = True
    shards_parameters = True

    def __init__(self, job: LearningJob, model: Model, device: torch.device) -> None:
        self._device = device
        self._dtype: torch.dtype = getattr(torch, job.runtime.dtype)
        self._offload = job.config.compute.offload
        self._max_grad_norm = job.config.train.max_grad_norm or torch.inf
        assert torch.distributed.group.WORLD
        self._mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)
        self.forward = self._shard(model)
        self._weights: dict[str, DTensor] = dict(model.named_parameters())
        self._adam_device = device if self._offload == "none" else torch.device("cpu")
        self._stepped = {
            name: _local(weight).to(self._adam_device) for name, weight in self._weights.items() if weight.requires_grad
        }
        self._adam = new_adam(self._stepped.values(), job.config.train, self._adam_device.type)

    def _shard(self, model: Model) -> Forward:
        is_pinned = self._device.type != "cpu"
        options: dict[str, Any] = {
            "mesh": self._mesh,
            "reshard_after_forward": True,
            "mp_policy": MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(is_pinned) if self._offload == "all" else OffloadPolicy(),
        }
        for unit in (*decoder_layers(model), model):
            fully_shard(unit, **options)
        is_sharded = all(isinstance(weight, DTensor) for weight in model.parameters())
        sharded: Forward = model
        if not (is_sharded and isinstance(model, FSDPModule)):
            raise StageFailed(f"FSDP2 was asked for, but torch left weights of {type(model).__name__} whole.")
        return sharded

    def place_frozen(self, model: Model) -> Forward:
        return self._shard(model)

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[object]:
        """Gradients are reduce-scattered after every micro-batch, since until then each rank holds them in full."""
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, learning_rate: float) -> float:
        for name, rows in self._stepped.items():
            weight = self._weights[name]
            # FSDP may have moved the rows since they were last read.
            rows.data = _local(weight).to(self._adam_device)
            gradient, weight.grad = weight.grad, None
            rows.grad = _local(gradient).to(rows.device) if isinstance(gradient, DTensor) else torch.zeros_like(rows)
        own = torch.nn.utils.get_total_norm([rows.grad for rows in self._stepped.values() if rows.grad is not None])
        squares = own.to(self._device).square()
        torch.distributed.all_reduce(squares)
        norm = squares.sqrt()
        if norm.isfinite():
            torch.nn.utils.clip_grads_with_norm_(self._stepped.values(), self._max_grad_norm, norm)
            set_learning_rate(self._adam, learning_rate)
            self._adam.step()
            if self._offload == "optimizer":
                for name, rows in self._stepped.items():
                    _local(self._weights[name]).copy_(rows)
        self._adam.zero_grad()
        return float(norm)

    def working_weight(self, name: str) -> Tensor:
        return self._gather(name, self._own(name, "weight").to(self._device, self._dtype))

    def read(self, name: str, part: Part) -> Tensor:
        own = self._own(name, part)
        return own if part == "step" else self._gather(name, own.to(self._device))

    def shard(self, name: str, part: Part) -> Shard:
        own, shape = self._own(name, part), self._weights[name].shape
        if part == "step":
            return Shard.whole(own)
        first_row = self._mesh.get_local_rank() * math.ceil(shape[0] / self._mesh.size())
        return Shard(own, first_row * shape[1:].numel(), tuple(shape))

    def write(self, name: str, part: Part, full: Tensor) -> None:
        if part != "step":
            placements = self._weights[name].placements
            full = distribute_tensor(full.to(self._device), self._mesh, placements, src_data_rank=None).to_local()
        self._own(name, part).copy_(full)

    def _own(self, name: str, part: Part) -> Tensor:
        return _local(self._weights[name]) if part == "weight" else state_of(self._adam, self._stepped[name])[part]

    def _gather(self, name: str, rows: Tensor) -> Tensor:
        weight = self._weights[name]
        sharded = DTensor.from_local(rows, self._mesh, weight.placements, shape=weight.shape, stride=weight.stride())
        return sharded.full_tensor()


def _local(sharded: DTensor) -> Tensor:
    with torch.no_grad():
        return sharded.to_local().detach()
