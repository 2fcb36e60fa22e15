"""Generating and grading: the one operation behind training, scoring, validation, the test and evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import tee

from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.protocol import Engine
from filterloop.records.jobs import RolloutJob
from filterloop.records.rollouts import GroupRequest, Rollout
from filterloop.rewards.grader import Grader
from filterloop.rewards.grades import Grade
from filterloop.rollouts.episodes import Generation, run_episodes, single_turn
from filterloop.rollouts.groups import Group, Trajectory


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


def source_for(job: RolloutJob, engine: Engine, codec: PromptCodec, grader: Grader) -> RolloutSource:
    """Return the source of the config's samples, which training and inference share."""
    return SingleTurnSource(engine, codec, grader, job.checkpoint_digest)


@dataclass(frozen=True)
class SingleTurnSource(RolloutSource):
    """Each rollout is one completion, graded by the config's rewards."""

    engine: Engine
    codec: PromptCodec
    grader: Grader
    checkpoint_digest: str

    def stream(self, requests: Iterable[GroupRequest], step: int = 0) -> Iterator[tuple[int, Group]]:
        ended, again = tee(run_episodes(self.engine, self.codec, map(single_turn, requests)))
        all_grades = self.grader.grade_all((one.request.sample, one.attempts) for _, one in ended)
        for grades, (position, generation) in zip(all_grades, again, strict=True):
            yield position, self._graded(generation, grades, step)

    def _graded(self, generation: Generation, grades: list[Grade], step: int) -> Group:
        request, sample, prompt = generation.request, generation.request.sample, generation.prompt
        answers = zip(generation.reports, generation.attempts, grades, strict=True)
        rollouts = [
            Rollout(
                sample_id=sample.id,
                split=request.split,
                set=sample.set,
                source=sample.source,
                index=index,
                checkpoint=self.checkpoint_digest,
                step=step,
                text=report.text,
                finish_reason=report.finish_reason,
                prompt_tokens=len(prompt.tokens),
                completion_tokens=report.tokens,
                opening=attempt.opening or None,
                retagged=None if request.split == "train" else attempt.retagged,
                **vars(Grade(dict.fromkeys(grade.parts), None, None, report.error) if report.error else grade),
            )
            for index, (report, attempt, grade) in enumerate(answers)
        ]
        trajectories = [Trajectory(one.token_ids, one.logprobs, weights_version=step) for one in generation.completions]
        return Group(prompt.tokens, trajectories, rollouts, prompt.media)
