"""Starting the strategy that a job asks for. A library is imported only if it is used."""

import os

import torch

from filterloop.config.strategies import strategy_of
from filterloop.devices import collectives_of
from filterloop.models.loading import Model
from filterloop.privacy import LOOPBACK_ONLY
from filterloop.records.jobs import LearningJob
from filterloop.training.distributed.ddp import Ddp
from filterloop.training.distributed.deepspeed_setup import start_deepspeed
from filterloop.training.distributed.protocol import Strategy
from filterloop.training.distributed.units import always_reach_the_vision_side, require_experts_in_one_module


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
