"""Generate and grade: the one operation behind training rollouts, scoring, validation and the test."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from filterloop.data.prompts import PromptCodec
from filterloop.engines.protocol import Completion, Engine, Reported, Request
from filterloop.errors import StageFailed
from filterloop.records.media import Shown
from filterloop.records.prompts import Prompt
from filterloop.records.rollouts import GroupRequest, Rollout, derive_seed
from filterloop.rewards.functions import Attempt
from filterloop.rewards.grader import Grader
from filterloop.rewards.grades import Grade


@dataclass(frozen=True)
class Group:
    prompt: list[int]
    completions: list[Completion]
    rollouts: list[Rollout]
    media: tuple[Shown, ...] = ()


@dataclass(frozen=True)
class RolloutMaker:
    engine: Engine
    codec: PromptCodec
    grader: Grader
    checkpoint_digest: str

    def stream(self, requests: Iterable[GroupRequest], step: int = 0) -> Iterator[tuple[int, Group]]:
        """Yield each request's position with its group, as the engine finishes it."""
        source = enumerate(requests)
        pending: dict[int, tuple[GroupRequest, Prompt]] = {}

        def encoded() -> Iterator[Request]:
            for position, request in source:
                prompt = self.codec.prompt(request.sample)
                pending[position] = request, prompt
                seeds = [derive_seed(request.seed, index) for index in range(request.rollouts)]
                yield Request(position, prompt.tokens, seeds, request.sampling, prompt.media, request.sample)

        for position, completions in self.engine.generate(encoded()):
            if position not in pending:
                raise StageFailed(f"The engine answered request {position} twice, or without being asked.")
            request, prompt = pending.pop(position)
            if (returned := sum(bool(done.token_ids or done.reported) for done in completions)) != request.rollouts:
                raise StageFailed(
                    f"The engine returned {returned} of {request.rollouts} completions for sample {request.sample.id}."
                )
            yield position, self._grade(request, prompt, completions, step)
        lost = [request for request, _ in pending.values()] or [request for _, request in source]
        if lost:
            raise StageFailed(f"The engine returned nothing for {len(lost)} samples, such as {lost[0].sample.id}.")

    def make(self, requests: Iterable[GroupRequest], step: int = 0) -> list[Group]:
        """The groups in the order of their requests."""
        groups = dict(self.stream(requests, step))
        return [groups[position] for position in range(len(groups))]

    def _grade(self, request: GroupRequest, prompt: Prompt, completions: list[Completion], step: int) -> Group:
        sample = request.sample
        reports = [done.reported or self._read(done.token_ids) for done in completions]
        attempts = [Attempt(report.text, done.token_ids) for report, done in zip(reports, completions, strict=True)]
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
                **vars(Grade(dict.fromkeys(grade.parts), None, None, report.error) if report.error else grade),
            )
            for index, (report, grade) in enumerate(zip(reports, self.grader.grade(sample, attempts), strict=True))
        ]
        return Group(prompt.tokens, completions, rollouts, prompt.media)

    def _read(self, token_ids: list[int]) -> Reported:
        has_ended = self.codec.has_ended(token_ids)
        return Reported(self.codec.decode(token_ids), "stop" if has_ended else "length", len(token_ids))
