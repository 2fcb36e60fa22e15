"""A worker's memory plan, for the devices that it has really been given."""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from filterloop.memory.plan import MemoryPlan, plan_memory
from filterloop.memory.workloads import Hardware, workload_of
from filterloop.models.loading import all_gather_object, device_of
from filterloop.models.shapes import read_shape
from filterloop.records.jobs import LearningJob, RolloutJob, Runtime


@dataclass(frozen=True)
class DeviceMemory:
    total: int
    free: int
    allocated: int
    """The bytes that this process's tensors take."""


def device_properties(runtime: Runtime) -> Any:
    """Return the properties of the current accelerator. Asking takes none of its memory."""
    device = device_of(runtime)
    return torch.get_device_module(device).get_device_properties(device)


def device_memory(runtime: Runtime) -> DeviceMemory:
    """Return the memory of the current accelerator. What torch has only cached counts as free."""
    module = torch.get_device_module(device_of(runtime))
    module.empty_cache()
    free, total = module.mem_get_info()
    return DeviceMemory(total, free, module.memory_allocated())


def min_over_ranks(job: RolloutJob, value: float) -> float:
    """Return the minimum of `value` over the ranks. In training, all ranks must call this."""
    return min(all_gather_object(value)) if _rank_count(job) > 1 else value


def plan_for_devices(job: RolloutJob) -> MemoryPlan:
    """Return the plan for the smallest device, which every rank then shares, or raise UnknownShape."""
    device_bytes = int(min_over_ranks(job, device_properties(job.runtime).total_memory))
    has_deepspeed = bool(min_over_ranks(job, find_spec("deepspeed") is not None))
    hardware = Hardware(_rank_count(job), device_bytes, has_deepspeed)
    return plan_memory(workload_of(job, hardware, partial(read_shape, trust_remote_code=job.config.trust_remote_code)))


def _rank_count(job: RolloutJob) -> int:
    is_joint = isinstance(job, LearningJob) and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_joint else 1
