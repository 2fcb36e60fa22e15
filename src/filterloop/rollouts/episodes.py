"""Running episodes on an engine, each at its own pace. A single turn is the simplest episode."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Generic, Self, TypeAlias, TypeVar

from filterloop import heartbeat
from filterloop.data.prompts.chat_template import END_THINK, THINK
from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Completion, Engine, Reported, Request
from filterloop.errors import StageFailed
from filterloop.records.rollouts import GroupRequest, derive_seed
from filterloop.records.samples import Message, Prompt
from filterloop.rewards.attempts import Attempt

T = TypeVar("T")
# Environments that answer within this time of each other get into one batch.
_BATCHING_SECONDS = 0.05


@dataclass(frozen=True)
class Turn:
    """A request whose prompt is already tokens, as that of an episode's later turn must be."""

    request: GroupRequest
    prompt: Prompt
    history: Sequence[Message] = ()


@dataclass(frozen=True)
class Generation:
    """The engine's answer to one request. The lists have an entry for each completion."""

    request: GroupRequest
    prompt: Prompt
    completions: list[Completion]
    reports: list[Reported]
    attempts: list[Attempt]


Episode: TypeAlias = Generator[GroupRequest | Turn | Future[Any] | list[Any], Any, T]
"""An episode yields a request or a turn to be sent its `Generation`, a future to be sent its result, or a list of
episodes, which then run side by side, to be sent their results. A future's error is raised in the episode."""

_Resume = Callable[[Any], None]


def run_episodes(
    engine: Engine,
    codec: PromptCodec,
    episodes: Iterable[Episode[T]],
    has_room: Callable[[], bool] = lambda: True,
    *,
    when_idle: bool = False,
) -> Iterator[tuple[int, T]]:
    """Yield each episode's position with its result, as it ends. One that waits for a future holds up no other.

    An episode begins only when the engine has room for it, and `has_room` agrees. With `when_idle`, results are held
    back until the engine has nothing to do, so that the caller may use its model and its device.
    """
    scheduler = _Scheduler(episodes, has_room)
    while scheduler.has_turn() or scheduler.waiting or scheduler.ended:
        if scheduler.has_turn():
            for resume, generation in _generate(engine, codec, scheduler):
                resume(generation)
                yield from () if when_idle else scheduler.results()
        elif not scheduler.ended:
            wait(scheduler.waiting, return_when=FIRST_COMPLETED)
        yield from () if when_idle and scheduler.has_turn() else scheduler.results()
        wait(scheduler.waiting, timeout=_BATCHING_SECONDS)
    assert has_room(), "episodes of an earlier call still hold the room that these need"


class _Scheduler(Generic[T]):
    """An iterator over the turns that are ready. After it has run out, it may have more."""

    def __init__(self, episodes: Iterable[Episode[T]], has_room: Callable[[], bool]) -> None:
        self._unbegun = enumerate(episodes)
        self._has_room = has_room
        self._ready: deque[tuple[_Resume, GroupRequest | Turn]] = deque()
        self._answered: deque[Future[Any]] = deque()
        self.waiting: dict[Future[Any], tuple[Episode[Any], _Resume]] = {}
        self.ended: deque[tuple[int, T]] = deque()
        self.has_run_out = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[_Resume, GroupRequest | Turn]:
        if self.has_turn():
            return self._ready.popleft()
        self.has_run_out = True
        raise StopIteration

    def has_turn(self) -> bool:
        while self._answered:
            heartbeat.beat()
            future = self._answered.popleft()
            error = future.exception()
            self._advance(*self.waiting.pop(future), None if error else future.result(), error)
        while not self._ready and self._has_room() and (following := next(self._unbegun, None)):
            self._advance(following[1], partial(self._end, following[0]), None)
        return bool(self._ready)

    def results(self) -> Iterator[tuple[int, T]]:
        while self.ended:
            yield self.ended.popleft()

    def _end(self, position: int, result: T) -> None:
        self.ended.append((position, result))

    def _advance(self, episode: Episode[Any], end: _Resume, answer: object, error: BaseException | None = None) -> None:
        try:
            wanted = episode.throw(error) if error else episode.send(answer)
        except StopIteration as stop:
            end(stop.value)
            return
        if isinstance(wanted, Future):
            self.waiting[wanted] = episode, end
            wanted.add_done_callback(self._answered.append)
        elif isinstance(wanted, list):
            self._fork(wanted, partial(self._advance, episode, end))
        else:
            self._ready.append((partial(self._advance, episode, end), wanted))

    def _fork(self, episodes: list[Episode[Any]], resume: _Resume) -> None:
        results: dict[int, Any] = {}

        def join(place: int, result: object) -> None:
            results[place] = result
            if len(results) == len(episodes):
                resume([results[place] for place in range(len(episodes))])

        for place, episode in enumerate(episodes):
            self._advance(episode, partial(join, place), None)
        if not episodes:
            resume([])


def _generate(engine: Engine, codec: PromptCodec, turns: _Scheduler[Any]) -> Iterator[tuple[_Resume, Generation]]:
    """Yield each turn's generation. Raise StageFailed unless the engine answers each request exactly once."""
    pending: dict[int, tuple[_Resume, Turn]] = {}

    def encoded(ready: tuple[_Resume, GroupRequest | Turn], number: int) -> Request:
        resume, wanted = ready
        turn = wanted if isinstance(wanted, Turn) else Turn(wanted, codec.prompt(wanted.sample))
        pending[number], request, prompt = (resume, turn), turn.request, turn.prompt
        seeds = [derive_seed(request.seed, index) for index in range(request.rollouts)]
        return Request(number, prompt.tokens, seeds, request.sampling, prompt.media, request.sample, turn.history)

    # Unlike a generator, a map goes on when its source has more.
    requests, turns.has_run_out = map(encoded, turns, count()), False
    for number, completions in engine.generate(requests):
        if number not in pending:
            raise StageFailed(f"The engine answered request {number} twice, or without being asked.")
        resume, turn = pending.pop(number)
        request, prompt = turn.request, turn.prompt
        if (returned := sum(bool(done.token_ids or done.reported) for done in completions)) != request.rollouts:
            raise StageFailed(
                f"The engine returned {returned} of {request.rollouts} completions for sample {request.sample.id}."
            )
        reports = [done.reported or read_tokens(codec, done.token_ids) for done in completions]
        pairs = zip(reports, completions, strict=True)
        attempts = [attempt_of(codec, prompt, report, done.token_ids) for report, done in pairs]
        yield resume, Generation(request, prompt, completions, reports, attempts)
    if not (pending or turns.has_run_out):
        deque(requests, maxlen=0)  # Requests that the engine never took are lost too.
    if lost := [turn.request for _, turn in pending.values()]:
        raise StageFailed(f"The engine returned nothing for {len(lost)} samples, such as {lost[0].sample.id}.")


def read_tokens(codec: PromptCodec, token_ids: list[int]) -> Reported:
    return Reported(codec.decode(token_ids), "stop" if codec.has_ended(token_ids) else "length", len(token_ids))


def attempt_of(codec: PromptCodec, prompt: Prompt, report: Reported, token_ids: list[int]) -> Attempt:
    opening, text = prompt.opening, codec.renderer.form.retagged(report.text)
    is_cut_off = report.finish_reason == "length"
    is_reasoning = THINK in opening.rpartition(END_THINK)[2]
    if report.reasoning:
        closing = "" if is_cut_off and not text else END_THINK
        text = ("" if is_reasoning else THINK) + report.reasoning + closing + text
    elif report.reasoning is not None and is_reasoning and not is_cut_off and END_THINK not in text:
        text = END_THINK + text
    elif opening[-1:].strip() and not text[:1].isspace():
        opening += codec.lost_space(token_ids)
    return Attempt(report.text, token_ids, opening, is_cut_off, None if text == report.text else text)
