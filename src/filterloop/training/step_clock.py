"""Where a step's time goes, and how much of it the engine and the trainer are idle."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeVar

from filterloop.engines.protocol import Completion, Engine, Request

T = TypeVar("T")
Phase = Literal["generation", "weight_sync", "engine", "update"]
"""Generation includes the weight sync, the engine's own work, and waiting for tools and rewards."""


class StepClock:
    """Adds up the seconds of each phase. With overlap, phases run at the same time."""

    def __init__(self) -> None:
        self.start_step()

    def start_step(self) -> None:
        self._started = time.perf_counter()
        self._spans: defaultdict[Phase, list[float]] = defaultdict(list)

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._spans[phase].append(time.perf_counter() - started)

    def timing_waits(self, phase: Phase, items: Iterable[T]) -> Iterator[T]:
        """Yield the items, and count the time that each takes to come."""
        started = time.perf_counter()
        for item in items:
            self._spans[phase].append(time.perf_counter() - started)
            yield item
            started = time.perf_counter()
        self._spans[phase].append(time.perf_counter() - started)

    def seconds(self, phase: Phase) -> float:
        return sum(self._spans[phase])

    def metrics(self, tokens: int, ranks: int) -> dict[str, float]:
        step = time.perf_counter() - self._started
        return {
            "generation_seconds": self.seconds("generation"),
            "weight_sync_seconds": self.seconds("weight_sync"),
            "update_seconds": self.seconds("update"),
            "step_seconds": step,
            "engine_idle": 1 - self.seconds("engine") / step,
            "trainer_idle": 1 - self.seconds("update") / step,
            "device_seconds": step * ranks,
            "throughput": tokens / (step * ranks),
        }


@dataclass(frozen=True)
class TimedEngine:
    engine: Engine
    clock: StepClock

    def generate(self, requests: Iterable[Request]) -> Iterator[tuple[int, list[Completion]]]:
        return self.clock.timing_waits("engine", self.engine.generate(requests))
