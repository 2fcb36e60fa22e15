"""A grader that keeps failing must fail the stage, or training would quietly learn nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence

from filterloop.config.task import GradingConfig
from filterloop.errors import StageFailed

# A few early failures are not yet a broken grader.
ROLLOUTS_BEFORE_JUDGING_THE_GRADER = 64


def has_enough_grades(errors: Sequence[str | None], settings: GradingConfig) -> bool:
    """`errors` has one entry per rollout: None if it was graded."""
    return sum(error is not None for error in errors) <= settings.max_failed_share * len(errors)


def require_enough_grades(errors: Iterable[str | None], settings: GradingConfig) -> None:
    errors = list(errors)
    if not has_enough_grades(errors, settings):
        counts = Counter(error for error in errors if error is not None)
        raise StageFailed(
            f"{counts.total()} of {len(errors)} rollouts could not be graded, more than grading.max_failed_share "
            f"({settings.max_failed_share:g}) allows. The most common cause: {counts.most_common(1)[0][0]}"
        )
