"""Each run's folder: its summary, settings and log, kept current so that `status` and `logs` need no server."""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import ValidationError

from filterloop.errors import BadInput, did_you_mean
from filterloop.files import write_text
from filterloop.records.summary import RunSummary, StageSummary
from filterloop.store.home import Home
from filterloop.store.verification import checkpoint_in, require_same_model

DIED = "Its process ended without a result. `filterloop resume` goes on from where it was."
RUN_ID = re.compile(r"[0-9a-f]{8}")


@dataclass(frozen=True)
class RunFolder:
    folder: Path

    @classmethod
    def named(cls, home: Home, name: str) -> Self:
        return cls(home.folder / "runs" / name)

    @property
    def name(self) -> str:
        """The folder's name, which is the run's id. A name that the user gave is in the summary."""
        return self.folder.name

    @property
    def summary_file(self) -> Path:
        return self.folder / "summary.json"

    @property
    def config(self) -> Path:
        """The file that `resume` starts from. It has every setting, with absolute paths."""
        return self.folder / "config.yaml"

    @property
    def log(self) -> Path:
        return self.folder / "run.log"

    @property
    def stage_clock(self) -> Path:
        """The file with the running stage's elapsed seconds, which is the only record of them after a kill."""
        return self.folder / "stage-seconds"

    @property
    def stop_request(self) -> Path:
        return self.folder / "stop"

    @property
    def closed_mark(self) -> Path:
        """This file exists once nothing of the run is left running in Prefect or MLflow."""
        return self.folder / "closed"

    @property
    def forgotten_mark(self) -> Path:
        """This file exists once `gc` has been told that the run's stages need not be kept."""
        return self.folder / "forgotten"

    @property
    def removed_mark(self) -> Path:
        """This file exists if `rm` has removed the run, but something still needs its record, as a fork does."""
        return self.folder / "removed"

    @property
    def defaults_file(self) -> Path:
        """The saved config holds the same values, but cannot tell them from those that the user gave."""
        return self.folder / "defaults.json"

    def decided_defaults(self) -> dict[str, Any]:
        """Return the settings that the run has decided by its model or its data."""
        with suppress(OSError, ValueError):
            return dict(json.loads(self.defaults_file.read_bytes()))
        return {}

    def note_defaults(self, values: dict[str, Any]) -> None:
        write_text(self.defaults_file, json.dumps(self.decided_defaults() | values))

    def state_before(self, round_number: int) -> Path:
        return self.folder / "states" / f"before-round-{round_number}.json"

    def owner_of_round(self, number: int | None) -> "RunFolder":
        """Return the run whose settings and data the round had. In a fork, that may be an earlier run."""
        if (fork := self.summary().fork) and (number is None or number < fork.round):
            return RunFolder(self.folder.with_name(fork.run)).owner_of_round(number)
        return self

    def set_attempt_aside(self) -> RunSummary | None:
        """Archive the summary, since Prefect's Retry reuses the run's id and may end before it has caught up."""
        if not self.stored_summary():
            return None
        summary = self.summary()
        summary.write(self.folder / "attempts" / f"{summary.attempt}.json")
        return summary

    def earlier_attempts(self) -> list[RunSummary]:
        """Return the summaries of the earlier attempts that can be read."""
        return list(filter(None, map(_read, self.folder.glob("attempts/*.json"))))

    def stored_summary(self) -> RunSummary | None:
        """Return the summary as last written, or None if it is missing or damaged."""
        return _read(self.summary_file)

    def damaged_file(self) -> Path | None:
        """Return a record of this run that cannot be read, if any. A user's folder never counts as damaged."""
        if self.stored_summary():
            return next((file for file in self.folder.glob("attempts/*.json") if not _read(file)), None)
        # A run that is just starting has its lock and neither of these files.
        has_begun = self.summary_file.exists() or self.config.exists()
        is_a_run = Path(self.lock().lock_file).exists() or (RUN_ID.fullmatch(self.name) and self.log.exists())
        return self.summary_file if has_begun and is_a_run and not self.stored_summary() else None

    def lock(self) -> FileLock:
        """The run's process holds this lock, which tells a running run from a killed one."""
        return FileLock(self.folder / "alive.lock")

    def is_alive(self) -> bool:
        try:
            with self.lock().acquire(timeout=0.1):
                return False
        except Timeout:
            return True

    def summary(self) -> RunSummary:
        if not (summary := self.stored_summary()):
            raise BadInput(
                f"The record of run {self.name} is damaged: {self.summary_file} cannot be read. "
                f"`filterloop run {self.config}` goes on with its settings, from the stages that it has computed. "
                f"`filterloop gc --forget {self.name}` gives the record up."
            )
        if summary.state != "running" or self.is_alive():
            return summary
        # Read again: it may have ended properly in between.
        summary = RunSummary.read(self.summary_file)
        if summary.state != "running":
            return summary
        killed = {"state": "failed", "seconds": self._seconds_on_the_clock()}
        stages = [s.model_copy(update=killed) if s.state == "running" else s for s in summary.stages]
        return summary.model_copy(update={"state": "failed", "reason": DIED, "stages": stages})

    def _seconds_on_the_clock(self) -> float | None:
        with suppress(OSError, ValueError):
            return float(self.stage_clock.read_text())
        return None


class RunRecord:
    """Writes a run's folder. Outside `alive` it writes nothing, as a dry run needs."""

    def __init__(self, home: Home, summary: RunSummary) -> None:
        self.summary = summary
        self.files = RunFolder.named(home, summary.run)
        self._home = home
        self._is_alive = False

    @contextmanager
    def alive(self) -> Iterator[None]:
        self.files.folder.mkdir(parents=True, exist_ok=True)
        with self.files.lock():
            files = self.files
            for mark in (files.stop_request, files.closed_mark, files.forgotten_mark, files.removed_mark):
                mark.unlink(missing_ok=True)
            self._is_alive = True
            try:
                self.update()
                write_text(self._home.latest_start, uuid.uuid4().hex)
                yield
            finally:
                self._is_alive = False

    def update(self, **changes: Any) -> None:
        self.summary = self.summary.model_copy(update=changes)
        if self._is_alive:
            self.summary.write(self.files.summary_file)

    def add_stage(self, stage: StageSummary) -> None:
        self.note_stage_seconds(0)
        self.update(stages=[*self.summary.stages, stage])

    def note_stage_seconds(self, seconds: float) -> None:
        """Write a file apart from the summary, so that another thread can call it."""
        if self._is_alive:
            with suppress(OSError):
                self.files.stage_clock.write_text(f"{seconds:.1f}")

    def update_stage(self, **changes: Any) -> None:
        *earlier, latest = self.summary.stages
        self.update(stages=[*earlier, latest.model_copy(update=changes)])

    def log(self, message: str) -> None:
        if self._is_alive:
            with suppress(OSError), self.files.log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {message}\n")


def run_name(flow_run_id: object) -> str:
    """A run's id is the end of Prefect's, since the start of that is a time stamp."""
    return str(flow_run_id)[-8:]


def run_folders(home: Home) -> list[RunFolder]:
    """Every folder in runs/, which may hold damaged runs and folders of the user's."""
    return [RunFolder(folder) for folder in sorted(home.folder.glob("runs/*/"))]


def all_runs(home: Home, *, removed_too: bool = False) -> list[RunFolder]:
    """Return the runs whose summary can be read, in the order in which they were started."""
    runs = (run for run in run_folders(home) if removed_too or not run.removed_mark.exists())
    started = {run: summary.started for run in runs if (summary := run.stored_summary())}
    return sorted(started, key=started.__getitem__)


def resumed_runs(home: Home, summary: RunSummary) -> Iterator[tuple[RunFolder, RunSummary]]:
    """Yield the run that this one resumes, then the run that that one resumed, and so on."""
    while summary.resumes and (earlier := RunFolder.named(home, summary.resumes)).stored_summary():
        yield earlier, (summary := earlier.summary())


def runs_by_name(home: Home) -> dict[str, list[RunFolder]]:
    """Return the runs that have each name, the earliest first. The name stands for the last of them."""
    found: dict[str, list[RunFolder]] = {}
    for run in all_runs(home):
        if (summary := run.stored_summary()) and summary.name:
            found.setdefault(summary.name, []).append(run)
    return found


def damaged_runs(home: Home) -> list[RunFolder]:
    """Return the damaged runs that have not been forgotten."""
    return [run for run in run_folders(home) if not run.forgotten_mark.exists() and run.damaged_file()]


def find_run(home: Home, name: str | None = None, *, removed_too: bool = False) -> RunFolder:
    """Find a run by its id or its name. The default is the run started last.

    A damaged run is found by its id, so that it can be forgotten. So is a removed one's record, with `removed_too`.
    """
    if name is None:
        runs = all_runs(home)
        _require_no_later_damage(home, runs[-1] if runs else None)
        if not runs:
            raise _no_runs(home)
        return runs[-1]
    by_id = run_with_id(home, run_name(name))
    if by_id and by_id.removed_mark.exists() and not removed_too:
        by_id = None
    if by_id and by_id.name == name:
        return by_id
    # A name comes before a longer text that ends in an id, such as a run's title or id in Prefect.
    if name in (named := runs_by_name(home)):
        return named[name][-1]
    if by_id:
        return by_id
    if not (known := [*named, *(run.name for run in all_runs(home))]):
        raise _no_runs(home)
    raise BadInput(f"There is no run {name!r} in {home.folder}. {did_you_mean(name, known)}")


def run_with_id(home: Home, run_id: str) -> RunFolder | None:
    run = RunFolder.named(home, run_id)
    is_inside = run.folder.parent == home.folder / "runs" and run.name == run_id
    return run if is_inside and (run.stored_summary() or run.damaged_file()) else None


def _no_runs(home: Home) -> BadInput:
    return BadInput(f"There are no runs in {home.folder}. Start one with `filterloop run`, or set FILTERLOOP_HOME.")


def latest_loop(home: Home) -> RunFolder:
    """A run that only scores or evaluates counts only where there is no other."""
    summaries = ((run, RunSummary.read(run.summary_file)) for run in reversed(all_runs(home)))
    loops = (run for run, summary in summaries if not (summary.only_scores or summary.evaluates))
    latest = next(loops, None) or find_run(home)
    _require_no_later_damage(home, latest)
    return latest


def _require_no_later_damage(home: Home, latest: RunFolder | None) -> None:
    """An older run must not be exported or resumed in the place of one whose start can no longer be read."""
    started = RunSummary.read(latest.summary_file).started if latest else ""
    for run in (run for run in damaged_runs(home) if not run.stored_summary()):
        last_active = (run.log if run.log.exists() else run.folder).stat().st_mtime
        if datetime.fromtimestamp(last_active, UTC).isoformat() > started:
            other = f"Name another, such as {latest.name}, or give" if latest else "Give"
            raise BadInput(
                f"Run {run.name} may be the latest, but its {run.summary_file} cannot be read. "
                f"{other} that record up with `filterloop gc --forget {run.name}`."
            )


def _read(summary_file: Path) -> RunSummary | None:
    try:
        return RunSummary.read(summary_file)
    except (OSError, ValidationError):
        return None


def best_model_of(earlier: RunFolder) -> str:
    if not (best := earlier.summary().best):
        raise BadInput(f"Run {earlier.name} has no checkpoint.")
    if not Path(best.path).is_dir():
        raise BadInput(f"The best checkpoint of run {earlier.name} is gone from {best.path}.")
    checkpoint = checkpoint_in(Path(best.path), earlier.summary())
    if checkpoint.model.is_dir():  # else finding the model says what is missing
        require_same_model(Home(earlier.folder.parent.parent), earlier.summary(), checkpoint)
    return best.path
