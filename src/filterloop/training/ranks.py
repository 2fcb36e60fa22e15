"""The training processes of one job."""

import os
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch.nn.parallel import DistributedDataParallel

from filterloop.engines.models import Model
from filterloop.errors import StageFailed
from filterloop.records.jobs import Runtime

T = TypeVar("T")


class Ranks:
    def __init__(self, runtime: Runtime, rendezvous: Path, timeout_minutes: float | None = None) -> None:
        self.rank = int(os.environ.get("RANK", "0"))
        self.count = int(os.environ.get("WORLD_SIZE", "1"))
        on_cpu = runtime.device == "cpu"
        if self.count > 1:
            if not on_cpu:
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            torch.distributed.init_process_group(
                "gloo" if on_cpu else "nccl",
                os.environ.get("FILTERLOOP_RENDEZVOUS") or rendezvous.absolute().as_uri(),
                # A rank may wait long for another to generate or save. Hangs are for recovery.stall_minutes to end.
                timeout=timedelta(minutes=timeout_minutes) if timeout_minutes else timedelta(days=7),
                rank=self.rank,
                world_size=self.count,
            )
        # Experts that no token was routed to get no gradient, and ranks run different numbers of forward passes.
        ddp = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
        self.accelerator = Accelerator(cpu=on_cpu, mixed_precision="no", kwargs_handlers=[ddp])
        self.device: torch.device = self.accelerator.device

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def wrap(self, model: Model) -> Model:
        wrapped = self.accelerator.prepare_model(model)
        if self.count > 1 and not isinstance(wrapped, DistributedDataParallel):
            raise StageFailed(f"DDP over {self.count} processes was asked for, but accelerate gave {type(wrapped)}.")
        return wrapped

    def mine(self, items: list[T]) -> list[T]:
        return items[self.rank :: self.count]

    def together(self, mine: list[T]) -> list[T]:
        """The inverse of `mine`: every rank's items, in their first order. All ranks must call it."""
        if self.count == 1:
            return mine
        shares: list[list[T]] = [[] for _ in range(self.count)]
        torch.distributed.all_gather_object(shares, mine)
        return [shares[index % self.count][index // self.count] for index in range(sum(map(len, shares)))]
