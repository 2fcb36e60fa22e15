"""What each step of a round trains on and at what rate: functions of the step alone."""

import math
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import TypeVar

import numpy as np

from filterloop.config.training import ScheduleConfig, TrainConfig
from filterloop.records.rollouts import derive_seed

T = TypeVar("T")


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
        # From 1 / warmup_steps rather than from 0, which would waste the first step's rollouts.
        return (steps_done + 1) / warmup_steps
    if schedule.kind == "constant":
        return 1.0
    progress = min(1.0, (steps_done - warmup_steps) / max(1, total_steps - warmup_steps))
    return 1 - progress if schedule.kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
