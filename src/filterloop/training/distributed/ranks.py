"""The training processes of one job."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Self, TypeVar

import torch

from filterloop.devices import collectives_of
from filterloop.models.loading import all_gather_object, device_of
from filterloop.records.jobs import JobFolder, LearningJob, Runtime

T = TypeVar("T")


class Ranks:
    def __init__(self, runtime: Runtime, rendezvous: Path, timeout_minutes: float | None = None) -> None:
        self.rank = int(os.environ.get("RANK", "0"))
        self.count = int(os.environ.get("WORLD_SIZE", "1"))
        self.device = device_of(runtime, int(os.environ["LOCAL_RANK"]) if self.count > 1 else None)
        if self.count > 1:
            torch.distributed.init_process_group(
                collectives_of(runtime.device),
                os.environ.get("FILTERLOOP_RENDEZVOUS") or rendezvous.absolute().as_uri(),
                # A rank may wait long for another to generate or save. Hangs are for recovery.stall_minutes to end.
                timeout=timedelta(minutes=timeout_minutes) if timeout_minutes else timedelta(days=7),
                rank=self.rank,
                world_size=self.count,
            )

    @classmethod
    def of(cls, job: LearningJob, folder: JobFolder) -> Self:
        return cls(job.runtime, folder.rendezvous, job.config.compute.of_stage("train").collective_timeout_minutes)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: list[T]) -> list[T]:
        return items[self.rank :: self.count]

    def all_gather(self, shard: list[T]) -> list[T]:
        """The inverse of `shard`: every rank's items, in their first order. All ranks must call it."""
        if self.count == 1:
            return shard
        shards = all_gather_object(shard)
        return [shards[index % self.count][index // self.count] for index in range(sum(map(len, shards)))]

    def broadcast(self, value: T) -> T:
        """Return the main rank's value, once all ranks have called it."""
        return self.all_gather([value])[0]

    def barrier(self) -> None:
        self.all_gather([None])
