"""Choosing the training strategy once a worker has its devices, and starting it. Its library is imported only then."""

import os
from typing import TypeVar

import torch

from filterloop.config.strategies import strategy_of
from filterloop.devices import NO_BFLOAT16, collectives_of, has_bfloat16
from filterloop.engines.device_memory import device_properties, plan_for_devices
from filterloop.errors import BadInput
from filterloop.memory.cures import gib, why_it_cannot_fit
from filterloop.memory.plan import MemoryPlan
from filterloop.memory.workloads import UnknownShape
from filterloop.models.loading import Model
from filterloop.privacy import LOOPBACK_ONLY
from filterloop.records.events import EventLog
from filterloop.records.jobs import InferJob, JobFolder, LearningJob, RolloutJob
from filterloop.training.distributed.ddp import Ddp
from filterloop.training.distributed.deepspeed_setup import start_deepspeed
from filterloop.training.distributed.protocol import Strategy
from filterloop.training.distributed.ranks import Ranks
from filterloop.training.distributed.units import always_reach_the_vision_side, require_experts_in_one_module

_Job = TypeVar("_Job", bound=LearningJob)


def with_fitting_strategy(job: _Job, ranks: Ranks, folder: JobFolder) -> _Job:
    """Return the job with `compute.strategy` resolved. All ranks must call this, and all get the same."""
    if not (plan := _checked_plan(job)):
        return job
    assert plan.strategy
    assert plan.work.hardware.device_bytes
    if ranks.is_main:
        is_chosen = job.config.compute.strategy == "auto" and not job.config.compute.deepspeed
        message = (
            f"{'compute.strategy: auto takes' if is_chosen else 'The strategy is'} {plan.strategy}, which by the plan "
            f"needs {gib(plan.peak)} of each device's {gib(plan.work.hardware.device_bytes)}."
        )
        print(message)
        EventLog(folder.events).notice(message)
    compute = job.config.compute.model_copy(update={"strategy": plan.strategy})
    return job.model_copy(update={"config": job.config.model_copy(update={"compute": compute})})


def require_inference_to_fit(job: InferJob) -> None:
    if job.runtime.engine in ("transformers", "vllm"):
        _checked_plan(job)


def _checked_plan(job: RolloutJob) -> MemoryPlan | None:
    """Return the memory plan, or None on a CPU or for an unknown shape. Raise BadInput if the devices cannot work."""
    if job.runtime.device == "cpu":
        return None
    device = device_properties(job.runtime)
    if job.runtime.dtype == "bfloat16" and not has_bfloat16(job.runtime.device, getattr(device, "major", None)):
        raise BadInput(NO_BFLOAT16.format(device.name))
    try:
        plan = plan_for_devices(job)
    except UnknownShape as error:
        then = f" The strategy is {strategy_of(job.config.compute)}." if isinstance(job, LearningJob) else ""
        print(f"Memory is not planned, because {error}.{then}")
        return None
    if why := why_it_cannot_fit(plan):
        raise BadInput(why)
    return plan


def start_strategy(job: LearningJob, model: Model, device: torch.device) -> Strategy:
    name = strategy_of(job.config.compute)
    if name == "ddp":
        return Ddp(job, model, device)
    require_experts_in_one_module(model)
    always_reach_the_vision_side(model)
    if not torch.distributed.is_initialized():
        # The libraries need a group even for one rank. DeepSpeed and vLLM then look for its variables.
        os.environ.update(LOOPBACK_ONLY, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        backend, store = collectives_of(job.runtime.device), torch.distributed.HashStore()  # type: ignore[attr-defined]
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    if name == "fsdp2":
        from filterloop.training.distributed.fsdp2 import Fsdp2

        return Fsdp2(job, model, device)
    start_deepspeed(job.runtime)
    from filterloop.training.distributed.zero import Zero2, Zero3

    return Zero2(job, model, device) if name == "zero2" else Zero3(job, model, device)
