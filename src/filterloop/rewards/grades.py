"""Combines the reward functions' values into a rollout's reward and task score, and checks the failure rate."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from filterloop.config.task import GradingConfig, RewardPart
from filterloop.errors import BadInput, StageFailed
from filterloop.rewards.builtin import builtin_reward, is_shaping
from filterloop.rewards.logged import Logged

_ROUNDING_SLACK = 1e-6

# A few early failures are not yet a broken grader.
ROLLOUTS_BEFORE_JUDGING_THE_GRADER = 64


@dataclass(frozen=True)
class Value:
    """The result of one reward function on one completion."""

    number: float | None
    error: str | None = None
    score: float | None = None
    """A reward model's number, calibrated to lie between 0 and 1."""
    logged: Logged | None = field(default=None, compare=False)


Values = list[list[Value]]
"""The values of one group, as values[part][rollout]."""


@dataclass(frozen=True)
class Grade:
    parts: dict[str, float | None]
    reward: float | None
    score: float | None
    error: str | None
    metrics: dict[str, float] = field(default_factory=dict)
    extras: str | None = None


def part_names(parts: Sequence[RewardPart]) -> list[str]:
    names = [part.name.rpartition(":")[2] for part in parts]
    return [f"{name}_{index}" if names.count(name) > 1 else name for index, name in enumerate(names)]


def combine(parts: Sequence[RewardPart], values: Sequence[Sequence[Value]]) -> list[Grade]:
    """Return the grades of one group, from values[part][rollout].

    As in TRL, a part that returns None for the whole group does not apply to the sample. Any other gap leaves the
    rollout ungraded: counting it as 0 would teach the model that whatever trips the grader is wrong.
    """
    names = part_names(parts)
    applies = [any(value != Value(None) for value in column) for column in values]
    grades = []
    for row in zip(*values, strict=True):
        numbers = {name: value.number for name, value in zip(names, row, strict=True)}
        used = [entry for entry, used in zip(zip(parts, names, row, strict=True), applies, strict=True) if used]
        known = [(part, value.number, value.score) for part, _, value in used if value.number is not None]
        task = [(part.weight, _as_score(part, number, own)) for part, number, own in known if not is_shaping(part)]
        gaps = [f"{name}: {value.error or 'it returned no value'}" for _, name, value in used if value.number is None]
        logged = _logged_in(row)
        if gaps or not task:
            grades.append(Grade(numbers, None, None, gaps[0] if gaps else "no task reward returned a value", *logged))
            continue
        reward = sum(part.weight * number for part, number, _ in known if not part.score_only)
        score = sum(weight * score for weight, score in task) / sum(weight for weight, _ in task)
        grades.append(Grade(numbers, reward, score, None, *logged))
    return grades


def _logged_in(values: Iterable[Value]) -> tuple[dict[str, float], str | None]:
    """Return one rollout's metrics, and its extras as JSON. A name that several parts log has the last one's value."""
    metrics, extras = dict[str, float](), dict[str, Any]()
    for logged in filter(None, (value.logged for value in values)):
        metrics |= logged.metrics
        extras |= logged.extras
    return metrics, json.dumps(extras) if extras else None


def _as_score(part: RewardPart, number: float, calibrated: float | None) -> float:
    if calibrated is not None:
        return calibrated
    lowest, highest = part.range
    builtin = builtin_reward(part)
    score = ((builtin.task_value(number) if builtin else number) - lowest) / (highest - lowest)
    if not -_ROUNDING_SLACK <= score <= 1 + _ROUNDING_SLACK:
        raise BadInput(
            f"The reward {part.name} returned {number:g}, outside its range [{lowest:g}, {highest:g}]. Give its "
            "`range: [lowest, highest]`, or set `shaping: true` if it does not say whether the task was solved."
        )
    return min(1.0, max(0.0, score))


def has_enough_grades(errors: Iterable[str | None], settings: GradingConfig) -> bool:
    """`errors` has one entry per rollout, None if it was graded; or it is a Counter of those."""
    counts = Counter(errors)
    return counts.total() - counts[None] <= settings.max_failed_share * counts.total()


def require_enough_grades(errors: Iterable[str | None], settings: GradingConfig) -> None:
    """Fail the stage if the grader keeps failing, since training would otherwise quietly learn nothing."""
    if not has_enough_grades(everything := Counter(errors), settings):
        counts = Counter({error: count for error, count in everything.items() if error is not None})
        raise StageFailed(
            f"{counts.total()} of {everything.total()} rollouts could not be graded, more than "
            f"grading.max_failed_share ({settings.max_failed_share:g}) allows. "
            f"The most common cause: {counts.most_common(1)[0][0]}"
        )
