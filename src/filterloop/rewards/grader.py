"""Grading in child processes, so that a reward function that hangs or crashes costs only its own grade."""

import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import LifoQueue
from typing import Self

from filterloop import heartbeat, plugins
from filterloop.child import Child, ChildDied, ChildTimedOut
from filterloop.config.task import GradingConfig, RewardPart
from filterloop.privacy import redact
from filterloop.records.samples import Sample
from filterloop.rewards.functions import Attempt, load_reward
from filterloop.rewards.grades import Grade, Value, combine

Work = tuple[Sample, Sequence[Attempt]]
"""One group to be graded."""

_Question = tuple[int, Sample, Sequence[Attempt]]
_Reply = list[float | None] | str
"""A function's values, or what went wrong."""

# Enough that one slow group leaves no process idle, and few enough that grading keeps close behind the engine.
_GROUPS_AHEAD_PER_PROCESS = 8


class Grader:
    """Any thread may use it. Each process makes one call at a time, so no function needs to be thread-safe."""

    def __init__(self, parts: Sequence[RewardPart], settings: GradingConfig) -> None:
        self._parts = parts
        self._settings = settings
        title, prepare = "The process that loads the reward functions", partial(_load_functions, parts)
        self._children = [Child(title, prepare) for _ in range(settings.concurrency)]
        # Last in, first out: a process starts only when all those that have started are busy.
        self._idle: LifoQueue[Child[_Question, _Reply]] = LifoQueue()
        for child in reversed(self._children):
            self._idle.put(child)
        self._threads = ThreadPoolExecutor(settings.concurrency, "grader")

    def __enter__(self) -> Self:
        self._children[0].start()
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self._children:
            child.cancel()
        self._threads.shutdown(cancel_futures=True)
        for child in self._children:
            child.stop()

    def grade(self, sample: Sample, attempts: Sequence[Attempt]) -> list[Grade]:
        [grades] = self.grade_all([(sample, attempts)])
        return grades

    def grade_all(self, groups: Iterable[Work]) -> Iterator[list[Grade]]:
        """Each group's grades, in the groups' order. It reads ahead in `groups` if calls may run at once."""
        return (combine(self._parts, values) for values in self.values_of_all(groups))

    def values_of_all(self, groups: Iterable[Work]) -> Iterator[list[list[Value]]]:
        """As `grade_all`, but what each function returned, as values[part][rollout]."""
        parts = range(len(self._parts))
        if self._settings.concurrency == 1:
            yield from ([self._values(part, *group) for part in parts] for group in groups)
            return
        most_ahead = _GROUPS_AHEAD_PER_PROCESS * self._settings.concurrency
        begun: deque[list[Future[list[Value]]]] = deque()
        for group in groups:
            begun.append([self._threads.submit(self._values, part, *group) for part in parts])
            while begun and (len(begun) >= most_ahead or all(call.done() for call in begun[0])):
                yield [call.result() for call in begun.popleft()]
        yield from ([call.result() for call in calls] for calls in begun)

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
        child, seconds = self._idle.get(), self._settings.timeout_seconds
        try:
            return child.ask(question, seconds)
        except ChildTimedOut:
            return f"it took longer than grading.timeout_seconds ({seconds:g})"
        except ChildDied:
            return "its process died"
        finally:
            self._idle.put(child)


def _load_functions(parts: Sequence[RewardPart]) -> Callable[[_Question], _Reply]:
    functions = [load_reward(part) for part in parts]

    def answer(question: _Question) -> _Reply:
        part, sample, attempts = question
        try:
            return functions[part](sample, attempts)
        except Exception as error:
            # That is how a built-in says what it cannot grade, and no fault to be traced.
            if not plugins.is_reference(parts[part].name) and isinstance(error, ValueError | TimeoutError):
                return str(error)
            traceback.print_exc()
            return redact(f"{type(error).__name__}: {error}")

    return answer
