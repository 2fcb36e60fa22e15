"""Grading. Functions run in child processes, so that one that hangs or crashes costs only its own grade."""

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
from filterloop.errors import RetryableError
from filterloop.privacy import redact
from filterloop.reads.recorder import recorder
from filterloop.records.samples import Sample
from filterloop.rewards.attempts import Attempt, GradingGroup
from filterloop.rewards.builtin import builtin_reward, is_shaping
from filterloop.rewards.functions import load_reward
from filterloop.rewards.grades import Grade, Value, Values, combine, part_names
from filterloop.rewards.logged import Logged, RewardLog
from filterloop.rewards.models import RewardModels
from filterloop.rewards.services import ServiceReward

_Request = tuple[int, Sample, Sequence[Attempt]]
_Reply = list[tuple[float | None, Logged]] | str
"""A reward function's values with what it has logged, or an error message."""
Calls = list[Future[list[Value]]]
"""The calls that together give one part's values for a group."""

# With this many, one slow group leaves no process idle, and grading still keeps close behind the engine.
_GROUPS_AHEAD_PER_CALL = 8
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
        self.part_names = part_names(parts)
        self._settings = settings
        builtins = enumerate(map(builtin_reward, parts))
        self._services = {number: reward for number, reward in builtins if isinstance(reward, ServiceReward)}
        self._waiters = {
            number: ThreadPoolExecutor(one.concurrency, "grader") for number, one in self._services.items()
        }
        self._functions = [number for number, part in enumerate(parts) if not (part.model or number in self._services)]
        title = "The process that loads the reward functions"
        prepare = partial(_load_functions, {number: parts[number] for number in self._functions})
        self._children = [Child(title, prepare) for _ in range(settings.concurrency)]
        # Last in, first out: a process starts only when all those that have started are busy.
        self._idle: LifoQueue[Child[_Request, _Reply]] = LifoQueue()
        for child in reversed(self._children):
            self._idle.put(child)
        self._threads = ThreadPoolExecutor(settings.concurrency, "grader")

    def __enter__(self) -> Self:
        try:
            if self._functions:
                self._children[0].start()
            for service in self._services.values():
                service.start()
            if self._models:
                self._models.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self._children:
            child.cancel()
        for number, service in self._services.items():
            self._waiters[number].shutdown(wait=False, cancel_futures=True)
            service.stop()
        self._threads.shutdown(cancel_futures=True)
        for child in self._children:
            child.stop()
        if self._models:
            self._models.stop()

    def grade_all(self, groups: Iterable[GradingGroup], known: Iterable[Values] | None = None) -> Iterator[list[Grade]]:
        """Yield each group's grades, in order. It reads ahead in `groups` if calls may run concurrently.

        `known` has each group's values from `submit`, if only the reward models are left to ask.
        """
        return (combine(self._parts, values) for values in self.values_of_all(groups, known))

    def values_of_all(self, groups: Iterable[GradingGroup], known: Iterable[Values] | None = None) -> Iterator[Values]:
        """Like `grade_all`, but yields each function's raw values."""
        groups, again = tee(groups)
        of_functions = (
            self._function_values(groups) if known is None else (own for own, _ in zip(known, groups, strict=True))
        )
        of_models = self._model_values(again) if any(part.model for part in self._parts) else ({} for _ in again)
        both = zip(of_functions, of_models, strict=True)
        return ([by_part.get(part, own) for part, own in enumerate(values)] for values, by_part in both)

    def submit(self, sample: Sample, attempts: Sequence[Attempt]) -> list[Calls]:
        """Start to grade a group by all parts but the reward models. Return each part's calls."""
        return [self._submit(part, sample, attempts) for part in range(len(self._parts))]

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

    def _function_values(self, groups: Iterable[GradingGroup]) -> Iterator[Values]:
        parts = range(len(self._parts))
        if self._settings.concurrency == 1 and not self._services:
            yield from ([self._values(part, *group) for part in parts] for group in groups)
            return
        concurrency = max([self._settings.concurrency, *(one.concurrency for one in self._services.values())])
        pending: deque[list[Calls]] = deque()
        for group in groups:
            pending.append(self.submit(*group))
            while len(pending) >= _GROUPS_AHEAD_PER_CALL * concurrency or (
                pending and all(call.done() for calls in pending[0] for call in calls)
            ):
                yield values_of(pending.popleft())
        yield from map(values_of, pending)

    def _submit(self, part: int, sample: Sample, attempts: Sequence[Attempt]) -> Calls:
        if not (part in self._services and self._parts[part].grades(sample.source)):
            return [self._threads.submit(self._values, part, sample, attempts)]
        # Equal completions are graded once. That saves calls, and a judge's noise then gives them no advantage.
        ask = partial(_ask_service, self._services[part], sample)
        calls: Calls = []
        for attempt in attempts:
            first = attempts.index(attempt)
            calls.append(calls[first] if first < len(calls) else self._waiters[part].submit(ask, attempt))
        return calls

    def _values(self, part: int, sample: Sample, attempts: Sequence[Attempt]) -> list[Value]:
        if not attempts or part not in self._functions or not self._parts[part].grades(sample.source):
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
        return [
            Value(None, _NOT_FINITE, logged=logged) if number and math.isnan(number) else Value(number, logged=logged)
            for number, logged in reply
        ]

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


def values_of(submitted: list[Calls]) -> Values:
    """Wait for what `Grader.submit` has started."""
    return [[value for call in calls for value in call.result()] for calls in submitted]


def _batches(groups: Iterable[GradingGroup]) -> Iterator[list[GradingGroup]]:
    batch: list[GradingGroup] = []
    for group in groups:
        batch.append(group)
        if sum(len(attempts) for _, attempts in batch) >= _ROLLOUTS_FOR_A_MODEL:
            yield batch
            batch = []
    if batch:
        yield batch


def _ask_service(service: ServiceReward, sample: Sample, attempt: Attempt) -> list[Value]:
    try:
        number = service.grade(sample, attempt)
    except (ValueError, RetryableError) as error:
        return [Value(None, redact(str(error)))]
    heartbeat.beat()
    return [Value(number) if math.isfinite(number) else Value(None, _NOT_FINITE)]


def _load_functions(parts: dict[int, RewardPart]) -> Callable[[_Request], _Reply]:
    parts = {number: one.model_copy(update={"options": with_secrets(one.options)}) for number, one in parts.items()}
    for part in filter(lambda part: plugins.is_reference(part.name), parts.values()):
        recorder().note_options(part.name, part.options)
        recorder().callers.owner_of_threads = part.name
    functions = {number: load_reward(part) for number, part in parts.items()}

    def answer(request: _Request) -> _Reply:
        part, sample, attempts = request
        try:
            numbers = functions[part](sample, attempts, log := RewardLog())
            return list(zip(numbers, log.by_rollout(len(attempts)), strict=True))
        except Exception as error:
            # These errors are how a built-in reward says that it cannot grade, so they get no traceback.
            if not plugins.is_reference(parts[part].name) and isinstance(error, ValueError | TimeoutError):
                return str(error)
            traceback.print_exc()
            return redact(f"{type(error).__name__}: {error}")

    return answer
