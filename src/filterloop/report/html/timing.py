"""Where the time went."""

from collections.abc import Sequence
from dataclasses import dataclass

from filterloop.records.summary import RunSummary, StageSummary
from filterloop.report.html.charts import COLOURS, Figure, figure, hovering, named_places, titled
from filterloop.report.html.source import Source
from filterloop.report.html.text import plot_text, round_title
from filterloop.report.stage_times import earlier_seconds
from filterloop.report.text import short_duration_text


@dataclass(frozen=True)
class Spent:
    phase: str
    stage: str
    here: float
    earlier: float
    """Seconds in other runs and attempts, on work that this one took over."""

    @property
    def seconds(self) -> float:
        return self.here + self.earlier


def time_spent(source: Source) -> list[Spent]:
    summary = source.summary
    earlier = earlier_seconds(summary, source.all_summaries, source.run.earlier_attempts())
    return [
        Spent(_phase(stage, summary), stage.name, stage.seconds or 0, seconds)
        for stage, seconds in zip(summary.stages, earlier, strict=True)
    ]


def time_rows(spent: Sequence[Spent]) -> list[dict[str, str]]:
    total, rows = sum(one.seconds for one in spent), []
    for stage, seconds in _by_stage(spent).items():
        rows.append({"stage": stage, "time": short_duration_text(seconds), "share": f"{seconds / total:.0%}"})
        if any(one.earlier for one in spent):
            rows[-1]["in this run"] = short_duration_text(sum(one.here for one in spent if one.stage == stage))
    return rows


def time_figure(spent: Sequence[Spent]) -> Figure:
    phases = list(dict.fromkeys(one.phase for one in spent))
    longest = max(sum(one.seconds for one in spent if one.phase == phase) for phase in phases)
    unit, size = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 180 else ("seconds", 1)
    stages, traces = list(_by_stage(spent)), []
    named = stages if len(stages) <= len(COLOURS) else stages[: len(COLOURS) - 1]
    groups = {stage: [stage] for stage in named} | {"others": stages[len(named) :]}
    for (name, members), colour in zip(groups.items(), COLOURS, strict=False):
        times = [sum(one.seconds for one in spent if one.phase == phase and one.stage in members) for phase in phases]
        labels = [(phase, f"{name}: {short_duration_text(time)}") for phase, time in zip(phases, times, strict=True)]
        bars = {"type": "bar", "name": plot_text(name), "y": [time / size for time in times]}
        if members:
            traces.append(bars | {"marker": {"color": colour}} | hovering(labels))
    x = named_places(phases, most=12)
    return figure(traces, x, titled(unit), height=270, barmode="stack", bargap=0.45, showlegend=True)


def _by_stage(spent: Sequence[Spent]) -> dict[str, float]:
    """The longest first."""
    totals = {one.stage: sum(other.seconds for other in spent if other.stage == one.stage) for one in spent}
    return {stage: totals[stage] for stage in sorted(totals, key=lambda stage: -totals[stage]) if totals[stage]}


def _phase(stage: StageSummary, summary: RunSummary) -> str:
    if summary.evaluates:
        return stage.subject if stage.subject and stage.name != "model" else "start"
    return "test" if stage.name == "test" else round_title(stage.round)
