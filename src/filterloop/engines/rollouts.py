"""Generate and grade: the one operation behind training rollouts, scoring, validation and the test."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import tee

from filterloop.data.prompts.codec import PromptCodec
from filterloop.engines.attempts import attempt_of, read_tokens
from filterloop.engines.protocol import Completion, Engine, Reported, Request
from filterloop.errors import StageFailed
from filterloop.records.media import Shown
from filterloop.records.rollouts import GroupRequest, Rollout, derive_seed
from filterloop.records.samples import Prompt
from filterloop.rewards.functions import Attempt, Work
from filterloop.rewards.grader import Grader
from filterloop.rewards.grades import Grade


@dataclass(frozen=True)
class Group:
    prompt: list[int]
    completions: list[Completion]
    rollouts: list[Rollout]
    media: tuple[Shown, ...] = ()


@dataclass(frozen=True)
class Generated:
    position: int
    request: GroupRequest
    prompt: Prompt
    completions: list[Completion]
    reports: list[Reported]
    attempts: list[Attempt]

    def to_grade(self) -> Work:
        return self.request.sample, self.attempts


@dataclass(frozen=True)
class RolloutMaker:
    engine: Engine
    codec: PromptCodec
    grader: Grader
    checkpoint_digest: str

    def stream(self, requests: Iterable[GroupRequest], step: int = 0) -> Iterator[tuple[int, Group]]:
        """Yield each request's position with its group, in the order in which the engine finishes them."""
        generated, again = tee(generate(self.engine, self.codec, requests))
        for grades, group in zip(self.grader.grade_all(group.to_grade() for group in generated), again, strict=True):
            yield group.position, self._graded(group, grades, step)

    def make(self, requests: Iterable[GroupRequest], step: int = 0) -> list[Group]:
        """The groups in the order of their requests."""
        groups = dict(self.stream(requests, step))
        return [groups[position] for position in range(len(groups))]

    def _graded(self, group: Generated, grades: list[Grade], step: int) -> Group:
        request, sample, prompt = group.request, group.request.sample, group.prompt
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
            for index, (report, attempt, grade) in enumerate(zip(group.reports, group.attempts, grades, strict=True))
        ]
        return Group(prompt.tokens, group.completions, rollouts, prompt.media)


def generate(engine: Engine, codec: PromptCodec, requests: Iterable[GroupRequest]) -> Iterator[Generated]:
    """In the order in which the engine finishes them. Each request is answered exactly once."""
    source = enumerate(requests)
    pending: dict[int, tuple[GroupRequest, Prompt]] = {}

    def encoded() -> Iterator[Request]:
        for position, request in source:
            prompt = codec.prompt(request.sample)
            pending[position] = request, prompt
            seeds = [derive_seed(request.seed, index) for index in range(request.rollouts)]
            yield Request(position, prompt.tokens, seeds, request.sampling, prompt.media, request.sample)

    for position, completions in engine.generate(encoded()):
        if position not in pending:
            raise StageFailed(f"The engine answered request {position} twice, or without being asked.")
        request, prompt = pending.pop(position)
        if (returned := sum(bool(done.token_ids or done.reported) for done in completions)) != request.rollouts:
            raise StageFailed(
                f"The engine returned {returned} of {request.rollouts} completions for sample {request.sample.id}."
            )
        reports = [done.reported or read_tokens(codec, done.token_ids) for done in completions]
        pairs = zip(reports, completions, strict=True)
        attempts = [attempt_of(codec, prompt, report, done.token_ids) for report, done in pairs]
        yield Generated(position, request, prompt, completions, reports, attempts)
    lost = [request for request, _ in pending.values()] or [request for _, request in source]
    if lost:
        raise StageFailed(f"The engine returned nothing for {len(lost)} samples, such as {lost[0].sample.id}.")
