"""The time that earlier runs have put into a run's stages."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from filterloop.records.summary import RunSummary, StageSummary


def earlier_seconds(summary: RunSummary, runs: Mapping[str, RunSummary], attempts: Sequence[RunSummary]) -> list[float]:
    """For each of its stages. `runs` are those of the store, by name, and `attempts` are its own earlier ones."""
    others = [*(run for name, run in runs.items() if name != summary.run), *attempts]
    computing = {s.path: s.seconds or 0 for run in others for s in run.stages if s.state == "computed"}
    unfinished: dict[str, float] = defaultdict(float)
    for run in (*attempts, *_resumed_runs(summary, runs)):
        for stage in run.stages:
            if stage.state == "failed":
                unfinished[_key_name(stage)] += stage.seconds or 0
    # Each is taken once, since the arms of an evaluation share stages.
    return [
        computing.pop(stage.path, 0) + (unfinished.pop(_key_name(stage), 0) if stage.path else 0)
        for stage in summary.stages
    ]


def _resumed_runs(summary: RunSummary, runs: Mapping[str, RunSummary]) -> Iterator[RunSummary]:
    while earlier := runs.get(summary.resumes or ""):
        yield earlier
        summary = earlier


def _key_name(stage: StageSummary) -> str:
    """The same for its work folder, work/KEY/output, and for what is published, stages/KEY-RUN."""
    folder = Path(stage.path or "")
    return folder.parent.name if folder.name == "output" else folder.name.rpartition("-")[0]
