"""Progress on stderr: a bar in a terminal, and an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from filterloop.privacy import redact
from filterloop.report.text import printable

_SECONDS_BETWEEN_LINES = 20


class Display:
    def __init__(self, log: Callable[[str], None]) -> None:
        """Every line also goes to `log`."""
        self._log = log
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bars: Progress | None = None
        self._title = ""
        self._last_line = 0.0

    def say(self, message: str) -> None:
        text = printable(redact(message))
        with suppress(OSError):  # a full disk or a closed terminal must not hide what went wrong
            self._console.print(text)
        self._log(text)

    @contextmanager
    def working_on(self, title: str) -> Iterator[None]:
        self._title, self._last_line = title, time.monotonic()
        if not self._console.is_interactive:
            yield
            return
        columns = (SpinnerColumn(), TextColumn(title), BarColumn(), TextColumn("{task.description}", markup=False))
        bars = Progress(*columns, TimeElapsedColumn(), TimeRemainingColumn(), console=self._console, transient=True)
        bars.add_task("", total=None)
        self._bars = bars
        try:
            with bars:
                yield
        finally:
            self._bars = None

    def advance(self, done: int, total: int, unit: str, detail: str = "") -> None:
        text = f"{done}/{total} {unit}{detail}"
        if self._bars:
            self._bars.update(self._bars.task_ids[0], completed=done, total=total, description=text)
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            (self._log if self._bars else self.say)(f"{self._title}: {text}")
