"""Generating and grading: the one operation behind training, scoring, validation, the test and evaluation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee

from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Engine
from filterloop.records.jobs import RolloutJob, TrainJob
from filterloop.records.rollouts import GroupRequest, Rollout
from filterloop.records.samples import read_ids
from filterloop.rewards.attempts import GradingGroup, TrainerState
from filterloop.rewards.grader import Grader, values_of
from filterloop.rewards.grades import Grade
from filterloop.rollouts.episodes import Episode, Generation, run_episodes
from filterloop.rollouts.groups import Group, Outcome, PendingGroups, Trajectory, UngradedGroup
from filterloop.rollouts.multi_turn import MultiTurn

_Played = Iterator[tuple[int, UngradedGroup]]


class RolloutSource(ABC):
    @abstractmethod
    def stream(self, requests: Iterable[GroupRequest], step: int = 0) -> Iterator[tuple[int, Group]]:
        """Yield each request's position with its graded group, in the order in which they finish.

        `step` counts the training steps that the engine's weights have taken since they were loaded.
        """

    def close(self) -> None:  # noqa: B027
        """End the processes that it has started."""


def source_for(job: RolloutJob, engine: Engine, codec: PromptCodec, grader: Grader) -> "SampleSource":
    """Return the source of the config's samples, which training and inference share."""
    multi_turn = MultiTurn(job, codec, grader) if job.config.has_episodes else None
    state_at = partial(_trainer_state, job, len(read_ids(job.pool))) if isinstance(job, TrainJob) else None
    return SampleSource(engine, codec, grader, job.checkpoint_digest, multi_turn, state_at)


def _trainer_state(job: TrainJob, pool_size: int, step: int) -> TrainerState:
    """Count as the learning rate's schedule does. The stage's cache key then holds all that the state depends on."""
    settings = job.config.train
    before, schedule = job.checkpoint.steps if settings.carry.schedule else 0, settings.schedule
    return TrainerState(
        global_step=before + step,
        max_steps=schedule.total_steps or before + schedule.stretch * settings.steps_in_round(pool_size),
        epoch=step / math.ceil(pool_size / settings.prompts_per_step),
    )


@dataclass(frozen=True)
class SampleSource(RolloutSource):
    """Each rollout is one completion, or an episode with tools. The config's rewards grade it."""

    engine: Engine
    codec: PromptCodec
    grader: Grader
    checkpoint_digest: str
    multi_turn: MultiTurn | None = None
    state_at: Callable[[int], TrainerState] | None = None
    """In training, it gives the state that rewards see at a step."""

    def stream(self, requests: Iterable[GroupRequest], step: int = 0) -> Iterator[tuple[int, Group]]:
        return self._grade(self._play(requests, step), step, has_values=bool(self.multi_turn))

    def begin(self, requests: Iterable[GroupRequest], step: int = 0, lag: int = 0) -> PendingGroups:
        """Return the groups in order. The caller can work on the first while rewards and tools finish the others.

        Single turns are all generated before this returns. Episodes are played during the iteration, which yields only
        while the engine is idle. `lag` counts the steps by which the engine's weights are behind `step`.
        """
        played = self._play(requests, step, when_idle=bool(self.multi_turn))
        if not self.multi_turn:
            calls = {at: (group, self.grader.submit(*self._to_grade(group, step))) for at, group in played}
            played = ((at, replace(calls[at][0], values=values_of(calls[at][1]))) for at in sorted(calls))
        return PendingGroups(self._grade(played, step, lag, has_values=True))

    def _play(self, requests: Iterable[GroupRequest], step: int, *, when_idle: bool = False) -> _Played:
        if turns := self.multi_turn:
            episodes = (turns.group(request, self._state(request, step)) for request in requests)
            return run_episodes(self.engine, self.codec, episodes, turns.toolbox.has_room, when_idle=when_idle)
        return run_episodes(self.engine, self.codec, map(_single_turn, requests))

    def _grade(self, played: _Played, step: int, lag: int = 0, *, has_values: bool) -> Iterator[tuple[int, Group]]:
        """With `has_values`, the reward functions have been asked, and only reward models are left."""
        ended, again = tee(played)
        known = None
        if has_values:
            ended, valued = tee(ended)
            known = (group.values for _, group in valued)
        all_grades = self.grader.grade_all((self._to_grade(group, step) for _, group in ended), known)
        for grades, (position, group) in zip(all_grades, again, strict=True):
            yield position, self._graded(group, iter(grades), step, lag)

    def _to_grade(self, group: UngradedGroup, step: int) -> GradingGroup:
        return group.to_grade(self._state(group.request, step))

    def _state(self, request: GroupRequest, step: int) -> TrainerState:
        return self.state_at(step) if self.state_at and request.split == "train" else TrainerState()

    def close(self) -> None:
        if self.multi_turn:
            self.multi_turn.toolbox.close()

    def _graded(self, group: UngradedGroup, grades: Iterator[Grade], step: int, lag: int) -> Group:
        request, sample, no_parts = group.request, group.request.sample, dict.fromkeys(self.grader.part_names)
        rollouts = [
            Rollout(
                sample_id=sample.id,
                split=request.split,
                set=sample.set,
                source=sample.source,
                index=index,
                checkpoint=self.checkpoint_digest,
                step=step,
                lag=lag,
                text=one.attempt.text,
                finish_reason=one.finish_reason,
                prompt_tokens=one.prompt_tokens,
                completion_tokens=one.completion_tokens,
                opening=one.attempt.opening or None,
                retagged=None if request.split == "train" else one.attempt.retagged,
                **vars(Grade(no_parts, None, None, one.error) if one.error else next(grades)),
                **one.episode,
            )
            for index, one in enumerate(group.outcomes)
        ]
        return Group(group.prompt.tokens, [one.trajectory for one in group.outcomes], rollouts, group.prompt.media)


def _single_turn(request: GroupRequest) -> Episode[UngradedGroup]:
    made: Generation = yield request
    prompt_tokens = len(made.prompt.tokens)
    outcomes = [
        Outcome(
            attempt,
            Trajectory(done.token_ids, done.logprobs, surprisal=done.surprisal),
            said.finish_reason,
            prompt_tokens,
            said.tokens,
            said.error,
        )
        for attempt, done, said in zip(made.attempts, made.completions, made.reports, strict=True)
    ]
    return UngradedGroup(request, made.prompt, outcomes)
