"""Grading in child processes, so that a reward function that hangs or crashes costs only its own grade."""

import math
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import tee
from queue import LifoQueue
from typing import Self

from filterloop import heartbeat, plugins
from filterloop.child import Child, ChildDied, ChildTimedOut
from filterloop.config.secrets import with_secrets
from filterloop.config.task import GradingConfig, RewardPart
from filterloop.privacy import redact
from filterloop.reads.recorder import recorder
from filterloop.records.samples import Sample
from filterloop.rewards.builtin import is_shaping
from filterloop.rewards.functions import Attempt, GradingGroup, load_reward
from filterloop.rewards.grades import Grade, Value, combine
from filterloop.rewards.models import RewardModels

_Request = tuple[int, Sample, Sequence[Attempt]]
_Reply = list[float | None] | str
"""A reward function's values, or an error message."""

# With this many, one slow group leaves no process idle, and grading still keeps close behind the engine.
_GROUPS_AHEAD_PER_PROCESS = 8
_ROLLOUTS_FOR_A_MODEL = 32
_RETRIES = 2
_TIMED_OUT = "it took longer than grading.timeout_seconds"
_NOT_FINITE = "it returned NaN or an infinity"


class Grader:
    """Grades groups from any thread. Each process makes one call at a time, so no reward needs to be thread-safe."""

    def __init__(
        self, parts: Sequence[RewardPart], settings: GradingConfig, models: RewardModels | None = None
    ) -> None:
        """Reward models need `models`. They have no time limit, and serve one thread at a time."""
        self._models = models if any(part.model for part in parts) else None
        self._parts = parts
        self._settings = settings
        title, prepare = "The process that loads the reward functions", partial(_load_functions, parts)
        self._children = [Child(title, prepare) for _ in range(settings.concurrency)]
        # Last in, first out: a process starts only when all those that have started are busy.
        self._idle: LifoQueue[Child[_Request, _Reply]] = LifoQueue()
        for child in reversed(self._children):
            self._idle.put(child)
        self._threads = ThreadPoolExecutor(settings.concurrency, "grader")

    def __enter__(self) -> Self:
        try:
            if not all(part.model for part in self._parts):
                self._children[0].start()
            if self._models:
                self._models.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self._children:
            child.cancel()
        self._threads.shutdown(cancel_futures=True)
        for child in self._children:
            child.stop()
        if self._models:
            self._models.stop()

    def grade_all(self, groups: Iterable[GradingGroup]) -> Iterator[list[Grade]]:
        """Yield each group's grades, in order. It reads ahead in `groups` if calls may run concurrently."""
        return (combine(self._parts, values) for values in self.values_of_all(groups))

    def values_of_all(self, groups: Iterable[GradingGroup]) -> Iterator[list[list[Value]]]:
        """Like `grade_all`, but yields each function's raw values, as values[part][rollout]."""
        if not any(part.model for part in self._parts):
            return self._function_values(groups)
        groups, again = tee(groups)
        both = zip(self._function_values(groups), self._model_values(again), strict=True)
        return ([of_models.get(part, own) for part, own in enumerate(values)] for values, of_models in both)

    def _model_values(self, groups: Iterable[GradingGroup]) -> Iterator[dict[int, list[Value]]]:
        """Yield each group's reward model values by part. A part that does not apply is left out."""
        assert self._models, "a reward model needs a grader that was given the models"
        for batch in _batches(groups):
            found: list[dict[int, list[Value]]] = [{} for _ in batch]
            for number, part in enumerate(self._parts):
                places = [place for place, (sample, _) in enumerate(batch) if part.model and part.grades(sample.source)]
                values = self._models.values(number, [batch[place] for place in places]) if places else []
                for place, own in zip(places, values, strict=True):
                    found[place][number] = own
            yield from found

    def _function_values(self, groups: Iterable[GradingGroup]) -> Iterator[list[list[Value]]]:
        parts = range(len(self._parts))
        if self._settings.concurrency == 1:
            yield from ([self._values(part, *group) for part in parts] for group in groups)
            return
        most_ahead = _GROUPS_AHEAD_PER_PROCESS * self._settings.concurrency
        pending: deque[list[Future[list[Value]]]] = deque()
        for group in groups:
            pending.append([self._threads.submit(self._values, part, *group) for part in parts])
            while pending and (len(pending) >= most_ahead or all(call.done() for call in pending[0])):
                yield [call.result() for call in pending.popleft()]
        yield from ([call.result() for call in calls] for calls in pending)

    def _values(self, part: int, sample: Sample, attempts: Sequence[Attempt]) -> list[Value]:
        if self._parts[part].model or not self._parts[part].grades(sample.source):
            return [Value(None)] * len(attempts)
        values = self._call(part, sample, attempts)
        # A part may return None for a whole group if another task reward grades it. Any other gap is a failure.
        if values == [Value(None)] * len(values) and not self._is_the_only_task_reward(part, sample):
            return values
        # One bad completion must not cost the group its grades, and a user's judge may fail only now and then.
        for _ in range(_RETRIES if plugins.is_reference(self._parts[part].name) else int(len(attempts) > 1)):
            values = [
                self._retry(part, sample, attempt, value) if value.number is None else value
                for value, attempt in zip(values, attempts, strict=True)
            ]
            if any(value.error and value.error.startswith(_TIMED_OUT) for value in values):
                break
        return values

    def _retry(self, part: int, sample: Sample, attempt: Attempt, failed: Value) -> Value:
        """A later None does not erase an error, or the part would count as one that does not apply."""
        [value] = self._call(part, sample, [attempt])
        return failed if value == Value(None) else value

    def _call(self, part: int, sample: Sample, attempts: Sequence[Attempt]) -> list[Value]:
        reply = self._ask((part, sample, attempts))
        heartbeat.beat()
        if isinstance(reply, str):
            return [Value(None, reply)] * len(attempts)
        return [Value(None, _NOT_FINITE) if number and math.isnan(number) else Value(number) for number in reply]

    def _is_the_only_task_reward(self, part: int, sample: Sample) -> bool:
        return [one for one in self._parts if one.grades(sample.source) and not is_shaping(one)] == [self._parts[part]]

    def _ask(self, request: _Request) -> _Reply:
        child, seconds = self._idle.get(), self._settings.timeout_seconds
        try:
            return child.ask(request, seconds)
        except ChildTimedOut:
            return f"{_TIMED_OUT} ({seconds:g})"
        except ChildDied:
            return "its process died"
        finally:
            self._idle.put(child)


def _batches(groups: Iterable[GradingGroup]) -> Iterator[list[GradingGroup]]:
    batch: list[GradingGroup] = []
    for group in groups:
        batch.append(group)
        if sum(len(attempts) for _, attempts in batch) >= _ROLLOUTS_FOR_A_MODEL:
            yield batch
            batch = []
    if batch:
        yield batch


def _load_functions(parts: Sequence[RewardPart]) -> Callable[[_Request], _Reply]:
    parts = [part.model_copy(update={"options": with_secrets(part.options)}) for part in parts]
    for part in filter(lambda part: plugins.is_reference(part.name), parts):
        recorder().note_options(part.name, part.options)
        recorder().callers.owner_of_threads = part.name
    functions = {number: load_reward(part) for number, part in enumerate(parts) if not part.model}

    def answer(request: _Request) -> _Reply:
        part, sample, attempts = request
        try:
            return functions[part](sample, attempts)
        except Exception as error:
            # These errors are how a built-in reward says that it cannot grade, so they get no traceback.
            if not plugins.is_reference(parts[part].name) and isinstance(error, ValueError | TimeoutError):
                return str(error)
            traceback.print_exc()
            return redact(f"{type(error).__name__}: {error}")

    return answer
