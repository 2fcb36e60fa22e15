"""How far a stage or a whole loop has come, and how long it has to go."""

from dataclasses import dataclass

from filterloop.records.summary import RunSummary
from filterloop.report.progress import Advance, time_left_text

# Where in its round a long stage begins. Each is drawn as half of it, and the short ones that follow as nothing.
_BEGINS_AT = {"train": 0.0, "infer": 0.5}


@dataclass(frozen=True)
class Outlook:
    share: float
    news: str | None
    details: list[str]

    @property
    def percent(self) -> int:
        return round(100 * self.share)

    def lines(self) -> list[str]:
        """Short ones, since the UI's cards cut long ones off."""
        return [" · ".join(filter(None, [f"{self.percent}%", self.news])), *filter(None, self.details)]


def stage_outlook(title: str, advance: Advance, has_finished: bool | None = None) -> Outlook:
    """`has_finished` is None while the stage runs."""
    if has_finished:
        return Outlook(1, "done", [title])
    news = time_left_text(advance.seconds_left) if has_finished is None else "not finished"
    return Outlook(advance.share, news, [title, advance.count])


def loop_outlook(summary: RunSummary, rounds: int, advance: Advance | None = None, stage_seconds: float = 0) -> Outlook:
    """`advance` and `stage_seconds` are those of the stage under way."""
    done, stage = float(len(summary.rounds)), next(reversed(summary.stages), None)
    details = [f"{len(summary.rounds)} of {rounds} rounds done"]
    news: str | None = summary.state
    if summary.state != "running":
        details.append((summary.reason or "").partition("\n")[0])
    else:
        news = time_left_text(_seconds_left(summary, rounds, stage_seconds))
        if stage and stage.state == "running":
            details.append(f"Now {stage.title}" + (f": {advance.count}" if advance else ""))
            if stage.round is not None:
                done += _BEGINS_AT.get(stage.name, 1) + (advance.share / 2 if advance else 0)
    return Outlook(1 if summary.has_reached_its_end else min(0.99, done / max(1, rounds)), news, details)


def _seconds_left(summary: RunSummary, rounds: int, stage_seconds: float) -> float | None:
    """At the pace of the latest round that trained, since a shrinking pool makes earlier ones a poor guide."""
    finished = len(summary.rounds)
    trained = [s.round for s in summary.stages if s.name == "train" and s.state == "computed" and not s.inherited]
    guides = [number for number in trained if number is not None and number < finished]
    if not guides or finished >= rounds:
        return None
    pace, spent = (sum(s.seconds or 0 for s in summary.stages if s.round == n) for n in (guides[-1], finished))
    return max(0, pace - spent - stage_seconds) + pace * (rounds - finished - 1)
