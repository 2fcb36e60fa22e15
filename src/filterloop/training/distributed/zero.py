"""ZeRO-2 and ZeRO-3: DeepSpeed's engine around our Adam."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed import utils
from torch import Tensor
from torch.nn import Module, ModuleList

from filterloop.errors import StageFailed
from filterloop.media.models import VISION_TOWER
from filterloop.models.loading import Model, autocast, move_buffers
from filterloop.records.jobs import LearningJob, Runtime
from filterloop.training.distributed.deepspeed_setup import deepspeed_config
from filterloop.training.distributed.protocol import Forward, Part, Shard, new_adam, set_learning_rate, state_of
from filterloop.training.distributed.units import decoder_layers


class Outline(Module):
    """The model as DeepSpeed sees it: the units that it hooks, and all other weights as the outline's own."""

    def __init__(self, model: Model, units: Iterable[Module], runtime: Runtime) -> None:
        super().__init__()
        self.units = ModuleList(units)
        in_units = set(self.units.parameters())
        for number, weight in enumerate(weight for weight in model.parameters() if weight not in in_units):
            self.register_parameter(f"other_{number}", weight)
        self._run = model.__call__
        self._runtime = runtime

    def forward(self, **inputs: object) -> object:
        with autocast(self._runtime):
            return self._run(**inputs)


class Zero(ABC):
    is_sharded = True
    stage: int

    def __init__(self, job: LearningJob, model: Model, device: torch.device) -> None:
        self._runtime = job.runtime
        self._device = device
        self._dtype: torch.dtype = getattr(torch, job.runtime.dtype)
        width = model.get_input_embeddings().weight.shape[1]
        self._config = deepspeed_config(job, self.stage, width)
        self._weights: dict[str, Any] = dict(model.named_parameters())
        trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        # DeepSpeed rounds all weights to the compute type, and makes its float32 ones from those.
        self._unrounded: dict[str, Tensor] = {
            name: weight.data for name, weight in self._weights.items() if weight.dtype != self._dtype
        }
        # A group has one count of steps, and a tower that was frozen in earlier rounds has taken fewer.
        tower = [name for name in trained if re.fullmatch(VISION_TOWER, name)]
        self._groups = [names for names in ([name for name in trained if name not in tower], tower) if names]
        is_offloaded = self._config["zero_optimization"].get("offload_optimizer", {}).get("device") == "cpu"
        groups = [{"params": [trained[name] for name in names]} for names in self._groups]
        self._adam = new_adam(groups, job.config.train, "cpu" if is_offloaded else device.type)
        self._engine = self._start_engine(model, self._adam)
        self.forward: Forward = partial(self._run, self._engine)
        self._states: list[list[dict[str, Tensor]]] = [[] for _ in groups]
        for group, flat in self._flat_weights():
            self._states[group].append(state_of(self._adam, flat))
        for name in trained:
            if name in self._unrounded:
                self.write(name, "weight", self._unrounded.pop(name))

    def _start_engine(self, model: Model, adam: torch.optim.AdamW | None) -> Any:
        for weight in model.parameters():
            weight.data = weight.data.to(self._dtype)
        engine, *_ = deepspeed.initialize(model=self._place(model), optimizer=adam, config=self._config)
        found = engine.zero_optimization_stage(), engine.dp_world_size
        if found != (self.stage, count := torch.distributed.get_world_size()):
            raise StageFailed(
                f"ZeRO-{self.stage} over {count} processes was asked for, but DeepSpeed gave "
                f"stage {found[0]} over {found[1]}."
            )
        return engine

    def _run(self, engine: Any, /, **inputs: object) -> object:
        # The engine would turn autocast off, with a warning. The outline turns it on again.
        with torch.autocast(self._device.type, enabled=False):
            return engine(**inputs)

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[object]:
        self._engine.set_gradient_accumulation_boundary(is_last)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss)

    def step(self, learning_rate: float) -> float:
        set_learning_rate(self._adam, learning_rate)
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf

    def read(self, name: str, part: Part) -> Tensor:
        if part == "step":
            return self._states_of(name)[0]["step"].clone()
        if name in self._unrounded:
            return self._unrounded[name]
        return self._gather(self._weights[name], part)

    def shard(self, name: str, part: Part) -> Shard:
        return Shard.whole(self.read(name, part)) if part == "step" else self._own(self._weights[name], part)

    def write(self, name: str, part: Part, full: Tensor) -> None:
        if part == "step":
            for state in self._states_of(name):
                state["step"].copy_(full)
        else:
            self._scatter(self._weights[name], part, full)

    def _states_of(self, name: str) -> list[dict[str, Tensor]]:
        return next(states for names, states in zip(self._groups, self._states, strict=True) if name in names)

    @abstractmethod
    def _place(self, model: Model) -> Outline: ...

    @abstractmethod
    def _flat_weights(self) -> Iterable[tuple[int, Tensor]]:
        """Return the flat tensors that DeepSpeed has Adam work on, each with the number of its group."""

    @abstractmethod
    def _own(self, weight: Any, part: Part) -> Shard: ...

    @abstractmethod
    def _gather(self, weight: Any, part: Part) -> Tensor: ...

    @abstractmethod
    def _scatter(self, weight: Any, part: Part, full: Tensor) -> None: ...


class Zero2(Zero):
    """Each rank has the full model in the compute dtype, and a shard of the gradients and of all float32 state."""

    stage = 2
    shards_parameters = False

    def __init__(self, job: LearningJob, model: Model, device: torch.device) -> None:
        super().__init__(job, model, device)
        # DeepSpeed would find each weight's place in Adam's state only after the first step.
        self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    def place_frozen(self, model: Model) -> Forward:
        placed: Forward = model.to(self._device)
        return placed

    def working_weight(self, name: str) -> Tensor:
        full: Tensor = self._weights[name].data
        return full

    def _place(self, model: Model) -> Outline:
        return Outline(model.to(self._device), [], self._runtime)

    def _flat_weights(self) -> Iterable[tuple[int, Tensor]]:
        return enumerate(self._engine.optimizer.single_partition_of_fp32_groups)

    def _own(self, weight: Any, part: Part) -> Shard:
        # DeepSpeed's public functions for this stage all gather.
        if (fragment := weight._hp_mapping) is None:
            return Shard(torch.empty(0), 0, tuple(weight.shape))
        values = fragment.get_hp_fragment(None if part == "weight" else part)
        return Shard(values, fragment.lp_fragment_address.start, tuple(weight.shape))

    def _gather(self, weight: Any, part: Part) -> Tensor:
        full: Tensor
        if part != "weight":
            full = utils.safe_get_full_optimizer_state(weight, part)
        else:
            full = utils.safe_get_full_fp32_param(weight) if weight.requires_grad else weight.data
        return full

    def _scatter(self, weight: Any, part: Part, full: Tensor) -> None:
        if part == "weight":
            utils.safe_set_full_fp32_param(weight, full)
            weight.data.copy_(full)
        else:
            utils.safe_set_full_optimizer_state(weight, full, part)


class Zero3(Zero):
    """Each rank has an equal shard of every flattened weight, and of its gradient and optimizer state."""

    stage = 3
    shards_parameters = True

    def place_frozen(self, model: Model) -> Forward:
        return partial(self._run, self._start_engine(model, None))

    def working_weight(self, name: str) -> Tensor:
        weight = self._weights[name]
        return self._all_gather(weight, weight.ds_tensor)

    def _place(self, model: Model) -> Outline:
        outline = Outline(model, decoder_layers(model), self._runtime)
        # This shards one weight at a time. The engine would first move all of them to the device.
        deepspeed.zero.Init(outline, config_dict_or_path=self._config, dtype=self._dtype)
        move_buffers(model, self._device)
        return outline

    def _flat_weights(self) -> Iterable[tuple[int, Tensor]]:
        zero = self._engine.optimizer
        return [(zero.sub_group_to_group_id[at], flat) for at, flat in enumerate(zero.fp32_partitioned_groups_flat)]

    def _own(self, weight: Any, part: Part) -> Shard:
        padded = self._padded(weight, part)
        start = torch.distributed.get_rank() * len(padded)
        return Shard(padded[: max(0, weight.ds_numel - start)], start, tuple(weight.ds_shape))

    def _gather(self, weight: Any, part: Part) -> Tensor:
        return self._all_gather(weight, self._padded(weight, part))

    def _padded(self, weight: Any, part: Part) -> Tensor:
        own: Tensor
        if part != "weight":
            own = utils.safe_get_local_optimizer_state(weight, part)
        else:
            own = utils.safe_get_local_fp32_param(weight) if weight.requires_grad else weight.ds_tensor
        return own

    def _all_gather(self, weight: Any, own: Tensor) -> Tensor:
        padded = torch.empty(torch.distributed.get_world_size() * len(own), dtype=own.dtype, device=self._device)
        torch.distributed.all_gather_into_tensor(padded, own.detach().to(self._device))
        return padded[: weight.ds_numel].view(weight.ds_shape)

    def _scatter(self, weight: Any, part: Part, full: Tensor) -> None:
        # DeepSpeed's function for a full tensor fails if the number of ranks does not divide its size.
        size = weight.ds_tensor.numel()
        own = full.flatten()[torch.distributed.get_rank() * size :][:size]
        own = torch.nn.functional.pad(own, (0, size - len(own)))
        if part == "weight":
            utils.safe_set_local_fp32_param(weight, own)
            # Small weights stay gathered, and that copy would be stale.
            weight.partition()
            weight.ds_tensor.data.copy_(own)
        else:
            utils.safe_set_local_optimizer_state(weight, own, part)
