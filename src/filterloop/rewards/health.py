"""A grader that keeps failing must fail the stage, or training would quietly learn nothing."""

from collections import Counter
from collections.abc import Iterable

from filterloop.config.task import GradingConfig
from filterloop.errors import StageFailed

# A few early failures are not yet a broken grader.
ROLLOUTS_BEFORE_JUDGING_THE_GRADER = 64


def has_enough_grades(errors: Iterable[str | None], settings: GradingConfig) -> bool:
    """`errors` has one entry per rollout, None if it was graded; or it is a Counter of those."""
    counts = Counter(errors)
    return counts.total() - counts[None] <= settings.max_failed_share * counts.total()


def require_enough_grades(errors: Iterable[str | None], settings: GradingConfig) -> None:
    if not has_enough_grades(everything := Counter(errors), settings):
        counts = Counter({error: count for error, count in everything.items() if error is not None})
        raise StageFailed(
            f"{counts.total()} of {everything.total()} rollouts could not be graded, more than "
            f"grading.max_failed_share ({settings.max_failed_share:g}) allows. "
            f"The most common cause: {counts.most_common(1)[0][0]}"
        )
