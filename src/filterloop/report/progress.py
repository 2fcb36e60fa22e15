"""Progress on stderr: a bar in a terminal, and an occasional line in a log."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from filterloop.privacy import redact
from filterloop.records.summary import RunSummary, StageSummary
from filterloop.report.text import duration_text, printable, score_text

_SECONDS_BETWEEN_LINES = 20
_SHOWN_OF_VALIDATION = re.compile(r"validation(/(.+/)?pass_at_\d+)?")


@dataclass(frozen=True)
class StageProgress:
    """How far a stage has come."""

    done: int
    total: int
    unit: str
    detail: str = ""
    seconds_left: float | None = None

    @property
    def share(self) -> float:
        return min(1, self.done / max(1, self.total))

    @property
    def count(self) -> str:
        return f"{self.done}/{self.total} {self.unit}{self.detail}"

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.count, time_left_text(self.seconds_left)]))


def time_left_text(seconds: float | None) -> str | None:
    return f"about {duration_text(max(1, seconds))} left" if seconds else None


def step_text(metrics: Mapping[str, float]) -> str:
    """Return what follows the count of training steps."""
    entropy = f", entropy {metrics['entropy']:.2f}" if "entropy" in metrics else ""
    return f", score {score_text(metrics.get('score'))}{entropy}"


def validation_text(metrics: Mapping[str, float | None]) -> str:
    """Return the score and pass@k among metrics that are named as in MLflow."""
    shown = {name: value for name, value in metrics.items() if _SHOWN_OF_VALIDATION.fullmatch(name)}
    return ", ".join(
        f"{name.removeprefix('validation/').replace('pass_at_', 'pass@')} {score_text(value)}"
        for name, value in shown.items()
    )


class EtaEstimator:
    """Estimates the time left from the count's first change on, so that loading and resumed work do not count."""

    def __init__(self) -> None:
        self._count: tuple[int, int] | None = None
        self._first_change: tuple[float, int] | None = None
        self._seconds_left: float | None = None

    def seconds_left(self, done: int, total: int, now: float) -> float | None:
        earlier, self._count = self._count, (done, total)
        if not earlier or total != earlier[1] or done < earlier[0]:  # such as another wave
            self._first_change = self._seconds_left = None
        elif done > earlier[0]:
            since, done_then = self._first_change = self._first_change or (now, done)
            if done > done_then:
                self._seconds_left = (total - done) * (now - since) / (done - done_then)
        return self._seconds_left


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit, but a run outlives whoever was reading its progress."""
        self.quiet = True


class Display:
    def __init__(self, log: Callable[[str], None]) -> None:
        """Every line also goes to `log`."""
        self._log = log
        self._console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bars: Progress | None = None
        self._title = ""
        self._last_line = 0.0
        self._pace = EtaEstimator()
        self.latest: StageProgress | None = None
        """The progress of the running stage."""

    def say(self, message: str) -> None:
        text = printable(redact(message))
        with suppress(OSError):  # a full disk or a closed terminal must not hide what went wrong
            self._console.print(text)
        self._log(text)

    @contextmanager
    def working_on(self, title: str) -> Iterator[None]:
        self._title, self._last_line = title, time.monotonic()
        self._pace, self.latest = EtaEstimator(), None
        if not self._console.is_interactive:
            yield
            return
        name, count = (TextColumn(field, markup=False) for field in ("{task.fields[title]}", "{task.description}"))
        columns = (SpinnerColumn(), name, BarColumn(), count)
        bars = Progress(*columns, TimeElapsedColumn(), TimeRemainingColumn(), console=self._console, transient=True)
        bars.add_task("", total=None, title=printable(title))
        self._bars = bars
        try:
            with bars:
                yield
        finally:
            self._bars = None

    def advance(self, done: int, total: int, unit: str, detail: str = "") -> None:
        self.latest = StageProgress(done, total, unit, detail, self._pace.seconds_left(done, total, time.monotonic()))
        if self._bars:
            self._bars.update(self._bars.task_ids[0], completed=done, total=total, description=self.latest.count)
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            (self._log if self._bars else self.say)(f"{self._title}: {self.latest}")


def earlier_seconds(summary: RunSummary, runs: Mapping[str, RunSummary], attempts: Sequence[RunSummary]) -> list[float]:
    """Return the seconds that the store's other `runs`, and this run's earlier `attempts`, spent on each stage."""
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
    """Return KEY, both from a work folder, work/KEY/output, and from a published one, stages/KEY-RUN."""
    folder = Path(stage.path or "")
    return folder.parent.name if folder.name == "output" else folder.name.rpartition("-")[0]
