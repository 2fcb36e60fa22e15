"""The comparison that a run belongs to, and its arms' runs."""

from dataclasses import dataclass

from filterloop.records.comparison import Comparison
from filterloop.records.summary import RunSummary
from filterloop.report.html.source import Source
from filterloop.report.html.text import last_part
from filterloop.store.runs import RunFolder


@dataclass(frozen=True)
class ArmRuns:
    name: str
    runs: list[RunSummary]


def comparison_of(source: Source) -> Comparison | None:
    """The latest that has the run as an arm, or that has repeated it from the cache as its own."""
    files = source.home.folder.glob("comparisons/*.json")
    for file in sorted(files, key=lambda file: -file.stat().st_mtime):
        with source.unless_unreadable(f"The comparison {file.stem}"):
            comparison = Comparison.read(file)
            is_an_arm = any(one.run == source.run.name for arm in comparison.arms for one in arm.runs)
            if is_an_arm or any(_stages(run) == _stages(source.summary) for run in runs_of(source, comparison)[0].runs):
                return comparison
    return None


def own_arm_of(source: Source) -> RunFolder | None:
    """If the run is a control: the config's own run with the same seed."""
    if comparison := comparison_of(source):
        own, *controls = comparison.arms
        seeds = [one.seed for arm in controls for one in arm.runs if one.run == source.run.name]
        for one in own.runs:
            if one.seed in seeds and one.run in source.all_summaries:
                return RunFolder(source.run.folder.with_name(one.run))
    return None


def runs_of(source: Source, comparison: Comparison) -> list[ArmRuns]:
    known = source.all_summaries
    return [
        ArmRuns(last_part(arm.name), [known[one.run] for one in arm.runs if one.run in known])
        for arm in comparison.arms
    ]


def _stages(summary: RunSummary) -> set[str | None]:
    return {stage.path for stage in summary.stages}
