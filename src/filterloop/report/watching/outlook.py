"""How far a whole loop has come, and how long it has to go."""

from filterloop.records.summary import RunSummary
from filterloop.report.progress import Advance
from filterloop.report.text import duration_text

# Where in its round a long stage begins. Each is drawn as half of it, and the short ones that follow as nothing.
_BEGINS_AT = {"train": 0.0, "infer": 0.5}


def loop_outlook(
    summary: RunSummary, rounds: int, advance: Advance | None = None, stage_seconds: float = 0
) -> tuple[float, str]:
    """A percentage, and sentences. `advance` and `stage_seconds` are those of the stage under way."""
    finished = len(summary.rounds)
    done, lines = float(finished), [f"{finished} of {rounds} rounds done."]
    stage = summary.stages[-1] if summary.stages else None
    if summary.state != "running":
        cause = (summary.reason or "").partition("\n")[0]
        lines = [f"{summary.state.capitalize()}.", *lines, cause]
    else:
        if (left := _seconds_left(summary, rounds, stage_seconds)) is not None:
            lines[0] = f"{finished} of {rounds} rounds done, about {duration_text(left)} left."
        if stage and stage.state == "running":
            lines.append(f"Now {stage.title}: {advance}." if advance else f"Now {stage.title}.")
            if stage.round is not None:
                done += _BEGINS_AT.get(stage.name, 1) + (advance.share / 2 if advance else 0)
    share = 1 if summary.has_reached_its_end else min(0.99, done / max(1, rounds))
    return round(100 * share), " ".join(lines).strip()


def _seconds_left(summary: RunSummary, rounds: int, stage_seconds: float) -> float | None:
    """At the pace of the latest round that trained, since a shrinking pool makes earlier ones a poor guide."""
    finished = len(summary.rounds)
    trained = [s.round for s in summary.stages if s.name == "train" and s.state == "computed" and not s.inherited]
    guides = [number for number in trained if number is not None and number < finished]
    if not guides or finished >= rounds:
        return None
    pace, spent = (sum(s.seconds or 0 for s in summary.stages if s.round == n) for n in (guides[-1], finished))
    left = max(0, pace - spent - stage_seconds) + pace * (rounds - finished - 1)
    return left if left >= 1 else None
