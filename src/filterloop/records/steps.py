"""What a stage's training reported of each step, read back from its jobs' events."""

from pathlib import Path

from filterloop.records.events import EventLog
from filterloop.records.jobs import JobFolder

Steps = dict[int, dict[str, float]]
"""Metrics by step, in order."""


def reported_steps(stage: Path) -> Steps:
    """Of all attempts. A step that a later attempt took again counts once."""
    steps: Steps = {}
    for job in sorted(stage.glob("jobs/*"), key=_attempt):
        events = [event for event in EventLog(JobFolder(job).events).read_new() if event.kind == "progress"]
        if events:
            steps = {step: metrics for step, metrics in steps.items() if step < events[0].done}
        for event in events:
            # An outside trainer may report one step in parts.
            steps[event.done] = event.metrics | steps.get(event.done, {})
    return dict(sorted(steps.items()))


def _attempt(job: Path) -> int:
    return int(job.suffix[1:]) if job.suffix[1:].isdecimal() else 1
