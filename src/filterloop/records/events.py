"""A worker's events, one JSON line each, and the steps' metrics that the orchestrator reads back from them."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from filterloop.records.jobs import JobFolder
from filterloop.records.stored import Document

Steps = dict[int, dict[str, float]]
"""Metrics by step, in order."""


class Event(Document):
    kind: Literal["progress", "notice", "bad_input", "failure", "may_pass"]
    message: str = ""
    done: int = 0
    total: int = 0
    metrics: dict[str, float] = Field({})


class EventLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._bytes_read = 0

    def append(self, event: Event) -> None:
        with self._path.open("ab") as file:
            file.write(event.model_dump_json().encode() + b"\n")

    def notice(self, message: str) -> None:
        self.append(Event(kind="notice", message=message))

    def read_new(self) -> list[Event]:
        """Return the events in the whole lines added since the last call."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._bytes_read)
            lines, newline, _ = file.read().rpartition(b"\n")
        self._bytes_read += len(lines) + len(newline)
        events = []
        for line in lines.split(b"\n"):
            with suppress(ValidationError):  # a full disk can cut a line short
                events.append(Event.model_validate_json(line))
        return events


def reported_steps(stage: Path) -> Steps:
    """Return the steps' metrics from all attempts at a stage. A step that a later attempt took again counts once."""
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
