"""Each run's summary, kept current in a file so that `status` needs no server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from filterloop.errors import BadInput, did_you_mean
from filterloop.records.summary import RunSummary, StageSummary
from filterloop.store.home import Home


class RunRecord:
    def __init__(self, home: Home, summary: RunSummary) -> None:
        self.summary = summary
        self.folder = home.subfolder("runs") / summary.run

    @contextmanager
    def alive(self) -> Iterator[None]:
        """Holds a lock, by which a run that is running is told from one whose process was killed."""
        self.folder.mkdir(exist_ok=True)
        with FileLock(self.folder / "alive.lock"):
            self.update()
            yield

    def update(self, **changes: Any) -> None:
        self.summary = self.summary.model_copy(update=changes)
        self.summary.write(self.folder / "summary.json")

    def add_stage(self, stage: StageSummary) -> None:
        self.update(stages=[*self.summary.stages, stage])

    def update_stage(self, **changes: Any) -> None:
        *earlier, latest = self.summary.stages
        self.update(stages=[*earlier, latest.model_copy(update=changes)])


def run_name(flow_run_id: object) -> str:
    """The end of Prefect's id: its start is a time stamp."""
    return str(flow_run_id)[-8:]


def read_run(home: Home, name: str | None = None) -> RunSummary:
    """A run's summary; by default that of the one started last."""
    files = {file.parent.name: file for file in home.folder.glob("runs/*/summary.json")}
    if not files:
        raise BadInput(f"There are no runs in {home.folder}. Start one with `filterloop run`, or set FILTERLOOP_HOME.")
    if name is None:
        name = max(files, key=lambda run: RunSummary.read(files[run]).started)
    if run_name(name) not in files:
        raise BadInput(f"There is no run {name!r} in {home.folder}. {did_you_mean(name, files)}")
    file = files[run_name(name)]
    # In this order: a run that ends in between has written its last summary by the time it is read.
    is_alive = _is_locked(file.with_name("alive.lock"))
    summary = RunSummary.read(file)
    if summary.state != "running" or is_alive:
        return summary
    stages = [s.model_copy(update={"state": "failed"}) if s.state == "running" else s for s in summary.stages]
    reason = "Its process ended without a result. Run the same config again: finished stages are kept."
    return summary.model_copy(update={"state": "failed", "reason": reason, "stages": stages})


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True
