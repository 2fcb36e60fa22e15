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
from filterloop.rewards.attempts import TrainerState
from filterloop.rewards.grader import Grader
from filterloop.rewards.grades import Grade
from filterloop.rollouts.episodes import Episode, Generation, run_episodes
from filterloop.rollouts.groups import Group, Outcome, Trajectory, UngradedGroup
from filterloop.rollouts.multi_turn import MultiTurn


class RolloutSource(ABC):
    @abstractmethod
    def stream(self, requests: Iterable[GroupRequest], step: int = 0) -> Iterator[tuple[int, Group]]:
        """Yield each request's position with its graded group, in the order in which they finish.

        `step` counts the training steps that the engine's weights have taken since they were loaded.
        """

    def groups(self, requests: Iterable[GroupRequest], step: int = 0) -> list[Group]:
        """Return the groups in the order of their requests."""
        groups = dict(self.stream(requests, step))
        return [groups[position] for position in range(len(groups))]

    def close(self) -> None:  # noqa: B027
        """End the processes that it has started."""


def source_for(job: RolloutJob, engine: Engine, codec: PromptCodec, grader: Grader) -> RolloutSource:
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
        def state(request: GroupRequest) -> TrainerState:
            return self.state_at(step) if self.state_at and request.split == "train" else TrainerState()

        if turns := self.multi_turn:
            episodes = (turns.group(request, state(request)) for request in requests)
            played = run_episodes(self.engine, self.codec, episodes, turns.toolbox.has_room)
            played, valued = tee(played)
            known = (group.values for _, group in valued)
        else:
            played, known = run_episodes(self.engine, self.codec, map(_single_turn, requests)), None
        ended, again = tee(played)
        all_grades = self.grader.grade_all((group.to_grade(state(group.request)) for _, group in ended), known)
        for grades, (position, group) in zip(all_grades, again, strict=True):
            yield position, self._graded(group, iter(grades), step)

    def close(self) -> None:
        if self.multi_turn:
            self.multi_turn.toolbox.close()

    def _graded(self, group: UngradedGroup, grades: Iterator[Grade], step: int) -> Group:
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
        trajectories = [replace(one.trajectory, weights_version=step) for one in group.outcomes]
        return Group(group.prompt.tokens, trajectories, rollouts, group.prompt.media)


def _single_turn(request: GroupRequest) -> Episode[UngradedGroup]:
    made: Generation = yield request
    prompt_tokens = len(made.prompt.tokens)
    outcomes = [
        Outcome(
            attempt,
            Trajectory(done.token_ids, done.logprobs),
            said.finish_reason,
            prompt_tokens,
            said.tokens,
            said.error,
        )
        for attempt, done, said in zip(made.attempts, made.completions, made.reports, strict=True)
    ]
    return UngradedGroup(request, made.prompt, outcomes)
