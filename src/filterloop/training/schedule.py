"""What each step of a round trains on, and at what rate. Both can be worked out again after a resume."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice, pairwise
from typing import Protocol, TypeVar

import numpy as np

from filterloop.config.training import ScheduleConfig, TrainConfig
from filterloop.curriculum.adaptive.history import SteeredPool
from filterloop.records.jobs import LearningJob, TrainJob
from filterloop.records.rollouts import Rollout, derive_seed
from filterloop.records.samples import Sample
from filterloop.training.distributed.ranks import Ranks

T = TypeVar("T")


class PromptSampler(Protocol):
    """All ranks call a sampler together, once for each step in turn."""

    def choose(self, steps_done: int) -> tuple[list[Sample], list[Sample]]:
        """Return the step's samples, and those of the next step if they are known, for reading media ahead."""
        ...

    def observe(self, rollouts: Sequence[Rollout]) -> None: ...


def prompt_sampler(job: TrainJob, pool: Sequence[Sample], ranks: Ranks, steps_done: int) -> PromptSampler:
    epochs = EpochSampler(job, pool, steps_done)
    if not job.steering:
        return epochs
    return _SteeredSampler(epochs, SteeredPool(job, job.steering, pool) if ranks.is_main else None, ranks)


class EpochSampler:
    """Goes through the pool in `train.order`, whatever the rollouts show."""

    def __init__(self, job: LearningJob, pool: Sequence[Sample], steps_done: int) -> None:
        batches = step_batches(pool, job.config.train, job.config.seed, job.round)
        self._pairs = pairwise(chain(islice(batches, steps_done, None), [[]]))

    def choose(self, steps_done: int) -> tuple[list[Sample], list[Sample]]:
        return next(self._pairs)

    def observe(self, rollouts: Sequence[Rollout]) -> None:
        pass


class _SteeredSampler:
    """Only the main rank has the pool: on another, a rounding error could choose differently."""

    def __init__(self, epochs: EpochSampler, pool: SteeredPool | None, ranks: Ranks) -> None:
        self._epochs = epochs
        self._pool = pool
        self._ranks = ranks

    def choose(self, steps_done: int) -> tuple[list[Sample], list[Sample]]:
        count = len(self._epochs.choose(steps_done)[0])
        return self._ranks.broadcast(self._pool.choose(count, steps_done) if self._pool else []), []

    def observe(self, rollouts: Sequence[Rollout]) -> None:
        if self._pool:
            self._pool.observe(rollouts)


def step_batches(pool: Sequence[T], settings: TrainConfig, seed: int, round_number: int) -> Iterator[list[T]]:
    def endless() -> Iterator[list[T]]:
        for epoch in count():
            order = np.arange(len(pool))
            if settings.order == "shuffled":
                np.random.default_rng(derive_seed(seed, round_number, "order", epoch)).shuffle(order)
            for start in range(0, len(pool), settings.prompts_per_step):
                yield [pool[index] for index in order[start : start + settings.prompts_per_step]]

    return islice(endless(), settings.steps_in_round(len(pool)))


def learning_rate_factor(steps_done: int, steps_in_round: int, schedule: ScheduleConfig) -> float:
    total_steps = schedule.total_steps or schedule.stretch * steps_in_round
    warmup_steps = schedule.warmup_steps or int(round(schedule.warmup_share * total_steps, 9))
    if steps_done < warmup_steps:
        # The rate starts at 1 / warmup_steps and not at 0, which would waste the first step's rollouts.
        return (steps_done + 1) / warmup_steps
    if schedule.kind == "constant":
        return 1.0
    progress = min(1.0, (steps_done - warmup_steps) / max(1, total_steps - warmup_steps))
    return 1 - progress if schedule.kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
