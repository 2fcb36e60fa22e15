"""Whether a round's checkpoint is kept, whether it is the best so far, and whether to go on."""

from collections.abc import Mapping
from typing import Literal

from filterloop.config.curriculum import SelectConfig
from filterloop.records.stored import Document, Record

Rival = Literal["current", "best", "last_gain"]
"""The fields of `Standing` that a round is compared with."""


class Standing(Record):
    """The validation scores that a round is judged against. None where nothing has been measured."""

    current: float | None = None
    """The score of the checkpoint that the round starts from."""
    best: float | None = None
    last_gain: float | None = None
    rounds_without_gain: int = 0


class Verdict(Document):
    accepted: bool
    is_best: bool
    standing: Standing
    stop_reason: str | None


def judge(score: float | None, before: Standing, settings: SelectConfig, paired: Mapping[str, float] = {}) -> Verdict:
    """`paired` has the gain over some of `before`'s scores, by name, on the samples that were graded in both."""

    def gain_over(name: Rival) -> float | None:
        rival: float | None = getattr(before, name)
        return None if rival is None or score is None else round(paired.get(name, score - rival), 12)

    if score is None:
        # With no validation at all, the latest model is the best guess; it never displaces a measured one.
        accepted = before.current is None or not settings.refuse_worse
        return Verdict(accepted=accepted, is_best=before.best is None, standing=before, stop_reason=None)
    is_worse = (gain := gain_over("current")) is not None and -gain > settings.tolerance
    accepted = not (settings.refuse_worse and is_worse)
    is_best = (gain := gain_over("best")) is None or gain >= 0
    is_gain = (gain := gain_over("last_gain")) is None or gain > settings.min_gain
    after = Standing(
        current=score if accepted else before.current,
        best=score if is_best else before.best,
        last_gain=score if is_gain else before.last_gain,
        rounds_without_gain=0 if is_gain else before.rounds_without_gain + 1,
    )
    stop_reason = None
    if settings.patience and after.rounds_without_gain >= settings.patience:
        stop_reason = f"Rounds in a row without gain on validation: {after.rounds_without_gain} (select.patience)."
    return Verdict(accepted=accepted, is_best=is_best, standing=after, stop_reason=stop_reason)
