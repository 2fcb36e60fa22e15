"""Grading in a child process, so that a reward function that hangs or crashes costs only its own grade."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from filterloop import heartbeat
from filterloop.child import Child, ChildDied, ChildTimedOut
from filterloop.config.task import GradingConfig, RewardPart
from filterloop.privacy import redact
from filterloop.records.samples import Sample
from filterloop.rewards.functions import Attempt, load_reward
from filterloop.rewards.grades import Grade, Value, combine

_Question = tuple[int, Sample, Sequence[Attempt]]
_Reply = list[float | None] | str
"""A function's values, or what went wrong."""


class Grader:
    def __init__(self, parts: Sequence[RewardPart], settings: GradingConfig) -> None:
        self._parts = parts
        self._timeout_seconds = settings.timeout_seconds
        self._child = Child("The process that loads the reward functions", partial(_load_functions, parts))

    def __enter__(self) -> Self:
        self._child.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._child.stop()

    def grade(self, sample: Sample, attempts: Sequence[Attempt]) -> list[Grade]:
        return combine(self._parts, [self._values(part, sample, attempts) for part in range(len(self._parts))])

    def _values(self, part: int, sample: Sample, attempts: Sequence[Attempt]) -> list[Value]:
        if not self._parts[part].grades(sample.source):
            return [Value(None)] * len(attempts)
        reply = self._ask((part, sample, attempts))
        heartbeat.beat()
        if not isinstance(reply, str):
            return [Value(number) for number in reply]
        if len(attempts) == 1:
            return [Value(None, reply)]
        # One bad completion must not cost the group its grades.
        return [value for attempt in attempts for value in self._values(part, sample, [attempt])]

    def _ask(self, question: _Question) -> _Reply:
        try:
            return self._child.ask(question, self._timeout_seconds)
        except ChildTimedOut:
            return f"it took longer than grading.timeout_seconds ({self._timeout_seconds:g})"
        except ChildDied:
            return "its process died"


def _load_functions(parts: Sequence[RewardPart]) -> Callable[[_Question], _Reply]:
    functions = [load_reward(part) for part in parts]

    def answer(question: _Question) -> _Reply:
        part, sample, attempts = question
        try:
            return functions[part](sample, attempts)
        except Exception as error:
            traceback.print_exc()
            return redact(f"{type(error).__name__}: {error}")

    return answer
