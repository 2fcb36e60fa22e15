"""What a rollout source gives, and a learner takes."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from filterloop.files import write_text
from filterloop.records.media import PromptMedium
from filterloop.records.rollouts import FinishReason, GroupRequest, Rollout
from filterloop.records.samples import Prompt
from filterloop.rewards.attempts import Attempt, GradingGroup, TrainerState
from filterloop.rewards.grades import Values


@dataclass(frozen=True)
class Trajectory:
    """The tokens that follow a prompt. `logprobs` and `mask` have an entry for each of them."""

    token_ids: list[int]
    logprobs: list[float] | None = None
    """The engine's log-probabilities, if they may differ from the trainer's. The loss then corrects for that."""
    mask: list[bool] | None = None
    """Which tokens the policy sampled, and so enter the loss. None stands for all, as in a single turn."""
    surprisal: float = field(default=0.0, compare=False)
    """Minus the sum of the sampled tokens' log-probabilities, as the engine drew them."""

    def __post_init__(self) -> None:
        if any(values is not None and len(values) != len(self.token_ids) for values in (self.logprobs, self.mask)):
            raise ValueError("a trajectory's tokens, log-probabilities and mask must have one length")

    @property
    def sampled_tokens(self) -> int:
        return len(self.token_ids) if self.mask is None else sum(self.mask)


@dataclass(frozen=True)
class Outcome:
    """A rollout that has ended, and is yet to be graded."""

    attempt: Attempt
    trajectory: Trajectory
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    error: str | None = None
    """The reason why it must not be graded."""
    episode: dict[str, Any] = field(default_factory=dict)
    """The fields of a `Rollout` that only an episode has."""


@dataclass(frozen=True)
class UngradedGroup:
    request: GroupRequest
    prompt: Prompt
    """What the rollouts' prompts have in common. A trajectory starts with the rest of its own."""
    outcomes: list[Outcome]
    values: Values = field(default_factory=list)
    """What the reward functions have given an episode's group, while its environments were still as it left them."""

    def to_grade(self, state: TrainerState) -> GradingGroup:
        attempts = [replace(outcome.attempt, trainer_state=state) for outcome in self.outcomes if not outcome.error]
        return self.request.sample, attempts


@dataclass(frozen=True)
class Group:
    """The rollouts of one prompt. Each has its tokens in `trajectories`, and its text and grades in `rollouts`."""

    prompt: list[int]
    trajectories: list[Trajectory]
    rollouts: list[Rollout]
    media: tuple[PromptMedium, ...] = ()


class PendingGroups:
    """Groups in the order of their requests. Iterating waits for each one's grades, and may be repeated."""

    def __init__(self, finishing: Iterator[tuple[int, Group]]) -> None:
        """`finishing` yields each position with its group, in any order."""
        self._finishing = finishing
        self._finished: dict[int, Group] = {}

    def __iter__(self) -> Iterator[Group]:
        for position in count():
            while position not in self._finished:
                if not (following := next(self._finishing, None)):
                    return
                self._finished.update([following])
            yield self._finished[position]


def write_groups(path: Path, groups: list[Group]) -> None:
    """Media are left out, since they follow from the samples."""
    write_text(path, json.dumps([asdict(replace(group, media=())) for group in groups]))


def read_groups(path: Path) -> list[Group]:
    return [
        Group(
            one["prompt"],
            [Trajectory(**row) for row in one["trajectories"]],
            [Rollout(**row) for row in one["rollouts"]],
        )
        for one in json.loads(path.read_bytes())
    ]
