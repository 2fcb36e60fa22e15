"""How far a stage or a whole loop has come, and how long it has to go."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat

from filterloop.records.summary import RunSummary
from filterloop.report.progress import StageProgress, time_left_text

# Where in its round a long stage begins. Each is drawn as half of it, and the short ones that follow as nothing.
_BEGINS_AT = {"train": 0.0, "infer": 0.5}
_NOW = "Now "
NOT_FINISHED = "not finished"


@dataclass(frozen=True)
class Outlook:
    share: float
    news: str | None
    details: list[str]

    @property
    def percent(self) -> int:
        return round(100 * self.share)

    def lines(self) -> list[str]:
        """Return short lines, since the UI's cards cut long ones off."""
        return [" · ".join(filter(None, [f"{self.percent}%", self.news])), *filter(None, self.details)]


def stage_outlook(title: str, advance: StageProgress, has_finished: bool | None = None) -> Outlook:
    """`has_finished` is None while the stage runs."""
    if has_finished:
        return Outlook(1, "done", [title])
    news = time_left_text(advance.seconds_left) if has_finished is None else NOT_FINISHED
    return Outlook(advance.share, news, [title, advance.count])


def final_card_lines(lines: Sequence[str], news: str) -> list[str] | None:
    """Return the final lines for a card whose process died, or None if the card already shows an end."""
    percent, _, told = lines[0].partition(" · ")
    if told and not told.endswith(" left"):
        return None
    return [f"{percent} · {news}", *(line for line in lines[1:] if not line.startswith(_NOW))]


def loop_outlook(
    summary: RunSummary,
    rounds: int,
    advance: StageProgress | None = None,
    stage_seconds: float = 0,
    earlier: Sequence[float] = (),
) -> Outlook:
    """`advance` and `stage_seconds` describe the running stage. `earlier` is each stage's time in other runs."""
    done, stage = float(len(summary.rounds)), next(reversed(summary.stages), None)
    details = [f"{len(summary.rounds)} of {rounds} rounds done"]
    news: str | None = summary.state_text
    if summary.state != "running":
        details.append((summary.reason or "").partition("\n")[0])
    else:
        news = time_left_text(_seconds_left(summary, rounds, advance, stage_seconds, earlier))
        if stage and stage.state == "running":
            details.append(f"{_NOW}{stage.title}" + (f": {advance.count}" if advance else ""))
            if stage.round is not None:
                done += _BEGINS_AT.get(stage.name, 1) + (advance.share / 2 if advance else 0)
    return Outlook(1 if summary.has_reached_its_end else min(0.99, done / max(1, rounds)), news, details)


def _seconds_left(
    summary: RunSummary, rounds: int, advance: StageProgress | None, stage_seconds: float, earlier: Sequence[float]
) -> float | None:
    """Extrapolate from the latest round that trained, since a shrinking pool makes earlier ones a poor guide."""
    finished, of_stage = len(summary.rounds), advance.seconds_left if advance else None
    if finished >= rounds:
        return of_stage
    # What a stage took to compute is known unless it came from another machine's store.
    took: dict[int | None, dict[str, float]] = defaultdict(dict)
    for stage, before in zip(summary.stages, chain(earlier, repeat(0.0)), strict=False):
        if stage.state == "computed" or before:
            took[stage.round][stage.name] = before + (0 if stage.inherited else stage.seconds or 0)
    if not (guides := [took[number] for number in range(finished) if "train" in took[number]]):
        return None
    begun = {stage.name: stage.state for stage in summary.stages if stage.round == finished}
    left = sum(seconds for name, seconds in guides[-1].items() if name not in begun)
    for name in (name for name, state in begun.items() if state == "running"):
        left += max(of_stage or 0, guides[-1].get(name, 0) - took[finished].get(name, 0) - stage_seconds)
    return left + sum(guides[-1].values()) * (rounds - finished - 1)
