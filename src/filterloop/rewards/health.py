"""A grader that keeps failing must fail the stage, or training would quietly learn nothing."""

from collections import Counter
from collections.abc import Iterable

from filterloop.config.task import GradingConfig
from filterloop.errors import StageFailed


def require_enough_grades(errors: Iterable[str | None], settings: GradingConfig) -> None:
    """`errors` has one entry per rollout: None if it was graded."""
    counts = Counter(errors)
    total = counts.total()
    failed = total - counts.pop(None, 0)
    if failed > settings.max_failed_share * total:
        raise StageFailed(
            f"{failed} of {total} rollouts could not be graded, more than grading.max_failed_share "
            f"({settings.max_failed_share:g}) allows. The most common cause: {counts.most_common(1)[0][0]}"
        )
