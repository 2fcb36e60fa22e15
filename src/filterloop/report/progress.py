"""Progress on stderr: a bar in a terminal, and an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from filterloop.privacy import redact
from filterloop.report.text import duration_text, printable

_SECONDS_BETWEEN_LINES = 20


@dataclass(frozen=True)
class Advance:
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


class Pace:
    """Measured from the first change in the count, so that neither loading nor an earlier attempt's work counts."""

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
        self._pace = Pace()
        self.latest: Advance | None = None
        """Of the stage under way."""

    def say(self, message: str) -> None:
        text = printable(redact(message))
        with suppress(OSError):  # a full disk or a closed terminal must not hide what went wrong
            self._console.print(text)
        self._log(text)

    @contextmanager
    def working_on(self, title: str) -> Iterator[None]:
        self._title, self._last_line = title, time.monotonic()
        self._pace, self.latest = Pace(), None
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
        self.latest = Advance(done, total, unit, detail, self._pace.seconds_left(done, total, time.monotonic()))
        if self._bars:
            self._bars.update(self._bars.task_ids[0], completed=done, total=total, description=self.latest.count)
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            (self._log if self._bars else self.say)(f"{self._title}: {self.latest}")
